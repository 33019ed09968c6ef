// The passes that fuse operators, by the text of a graph before and after each.
#include "compiler/passes/passes.h"
#include "support/pass_testing.h"

namespace taper::detail {
namespace {

TEST(FusePointwise, MakesOneProgramOfPointwiseOpsAndRowReductions) {
  EXPECT_TRUE(rewrites({fuse_pointwise, remove_dead_code}, R"(
    graph(%x: float32[4, 32], %scale: float32[32]):
      %scaled = aten.mul.Tensor(%x, %scale)
      %e = aten.exp(%scaled)
      %total = aten.sum.dim_IntList(%e, [1], True)
      %y = aten.div.Tensor(%e, %total)
      return %y
  )",
                       R"(
    graph(%x: float32[4, 32], %scale: float32[32]):
      %0: float32[4, 32] = taper.fused([%x, %scale], program='(x0, x1) {x2 = mul(x0, x1); x3 = exp(x2); x4 = row_sum(x3); x5 = div(x3, x4)}', dtype=float32)
      return %0
  )"));
}

TEST(FusePointwise, EndsAProgramAtAValueThatOthersRead) {
  EXPECT_TRUE(rewrites({fuse_pointwise, remove_dead_code}, R"(
    graph(%x: float32[4, 32]):
      %a = aten.neg(%x)
      %shared = aten.exp(%a)
      %b = aten.tanh(%shared)
      %y = aten.mul.Tensor(%b, %x)
      return %shared, %y
  )",
                       R"(
    graph(%x: float32[4, 32]):
      %0: float32[4, 32] = taper.fused([%x], program='(x0) {x1 = neg(x0); x2 = exp(x1)}', dtype=float32)
      %1: float32[4, 32] = taper.fused([%0, %x], program='(x0, x1) {x2 = tanh(x0); x3 = mul(x2, x1)}', dtype=float32)
      return %0, %1
  )"));
}

TEST(FormFusedMatmuls, FoldsAScaleAndAShiftForEachChannel) {
  EXPECT_TRUE(rewrites({form_fused_matmuls, remove_dead_code}, R"(
    graph(%x: float32[1, 3, 5, 5]):
      %conv = aten.convolution(%x, const float32[2, 3, 3, 3] @weight, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
      %scaled = aten.mul.Tensor(%conv, const float32[2, 1, 1] {2, 3})
      %y = aten.add.Tensor(%scaled, const float32[2, 1, 1] {0.5, -1})
      return %y
  )",
                       R"(
    graph(%x: float32[1, 3, 5, 5]):
      %0: float32[2, 3, 3, 3] = taper.assemble_weight([const float32[2, 3, 3, 3] @weight], scale=const float32[2] {2, 3}, dtype=float32)
      %1: float32[1, 2, 5, 5] = taper.fused_convolution(%x, %0, bias=const float32[2] {0.5, -1}, conv='stride=[1, 1], padding=[1, 1], dilation=[1, 1], groups=1')
      return %1
  )"));
}

TEST(FormFusedMatmuls, LeavesALinearLayerWhoseWeightIsAnInput) {
  EXPECT_TRUE(leaves_unchanged({form_fused_matmuls}, R"(
    graph(%x: float32[2, 8], %weight: float32[4, 8]):
      %y = aten.linear(%x, %weight)
      return %y
  )"));
}

TEST(FuseEpilogues, GivesAGatedLayersProgramToItsLaterMatmul) {
  EXPECT_TRUE(rewrites({form_fused_matmuls, fuse_pointwise, fuse_epilogues, remove_dead_code}, R"(
    graph(%x: float32[2, 8]):
      %gate = aten.linear(%x, const float32[4, 8] @gate)
      %up = aten.linear(%x, const float32[4, 8] @up)
      %activated = aten.silu(%gate)
      %y = aten.mul.Tensor(%activated, %up)
      return %y
  )",
                       R"(
    graph(%x: float32[2, 8]):
      %0: float32[4, 8] = taper.assemble_weight([const float32[4, 8] @gate], dtype=float32)
      %1: float32[2, 4] = taper.fused_linear(%x, %0)
      %2: float32[4, 8] = taper.assemble_weight([const float32[4, 8] @up], dtype=float32)
      %3: float32[2, 4] = taper.fused_linear(%x, %2, operands=[%1], epilogue='(x0, x1) {x2 = silu(x1); x3 = mul(x2, x0)}')
      return %3
  )"));
}

TEST(MergeMatmuls, JoinsTheLayersThatShareAnInputAndAPrecisionMark) {
  EXPECT_TRUE(rewrites({form_fused_matmuls, merge_matmuls, remove_dead_code}, R"(
    graph(%x: float32[2, 8]):
      %q = aten.linear(%x, const float32[2, 8] @q, const float32[2] {1, 2})
      %k = aten.linear(%x, const float32[3, 8] @k)
      %v = aten.linear(%x, const float32[3, 8] @v) [autocast=off]
      %y = aten.cat([%q, %k, %v], 1)
      return %y
  )",
                       R"(
    graph(%x: float32[2, 8]):
      %0: float32[5, 8] = taper.assemble_weight([const float32[2, 8] @q, const float32[3, 8] @k], dtype=float32)
      %1: float32[2, 5] = taper.fused_linear(%x, %0, bias=const float32[5] {1, 2, 0, 0, 0})
      %2: float32[2, 2] = aten.slice.Tensor(%1, dim=-1, start=0, end=2)
      %3: float32[2, 3] = aten.slice.Tensor(%1, dim=-1, start=2, end=5)
      %4: float32[3, 8] = taper.assemble_weight([const float32[3, 8] @v], dtype=float32)
      %5: float32[2, 3] = taper.fused_linear(%x, %4) [autocast=off]
      %6: float32[2, 8] = aten.cat([%2, %3, %5], dim=1)
      return %6
  )"));
}

TEST(FoldQuantizedWeights, DequantizesWhatFoldConstantsLeaves) {
  constexpr std::string_view kQuantized = R"(
    graph(%x: float32[2, 2]):
      %weight = taper.dequantize_bytes(const int8[2, 2] {1, 2, 3, 4}, const float32[2, 1] {0.5, 2}, dtype=float32)
      %y = aten.mul.Tensor(%x, %weight)
      return %y
  )";
  EXPECT_TRUE(leaves_unchanged({fold_constants}, kQuantized));
  EXPECT_TRUE(rewrites({fold_quantized_weights}, kQuantized, R"(
    graph(%x: float32[2, 2]):
      %0: float32[2, 2] = aten.mul.Tensor(%x, const float32[2, 2] {0.5, 1, 6, 8})
      return %0
  )"));
}

TEST(MultiplyPatches, MakesALinearLayerOfATrainedConvolutionOnFewPixels) {
  EXPECT_TRUE(rewrites({multiply_patches}, R"(
    graph(%x: float32[1, 4, 2, 2], %weight: float32[8, 4, 1, 1]):
      %y = aten.convolution(%x, %weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
      return %y
  )",
                       R"(
    graph(%x: float32[1, 4, 2, 2], %weight: float32[8, 4, 1, 1]):
      %0: float32[1, 2, 2, 4] = aten.movedim.int(%x, source=1, destination=-1)
      %1: float32[8, 4] = aten.flatten.using_ints(%weight, start_dim=1)
      %2: float32[1, 2, 2, 8] = aten.linear(%0, %1)
      %3: float32[1, 8, 2, 2] = aten.movedim.int(%2, source=-1, destination=1)
      return %3
  )"));
}

}  // namespace
}  // namespace taper::detail
