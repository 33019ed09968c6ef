// The patterns, by the text of a graph before and after they are rewritten.
#include "compiler/passes/passes.h"
#include "support/pass_testing.h"

namespace taper::detail {
namespace {

// Patterns are matched on decomposed graphs, and leave the nodes that they replace as dead code.
const PassFunctions kPatterns{decompose, rewrite_patterns, remove_dead_code};

TEST(Patterns, FindGeluSpelledWithErf) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%x: float32[2, 8]):
      %half = aten.mul.Tensor(%x, 0.5)
      %scaled = aten.div.Tensor(%x, 1.4142135623730951)
      %erf = aten.erf(%scaled)
      %gate = aten.add.Tensor(%erf, 1.0)
      %y = aten.mul.Tensor(%half, %gate)
      return %y
  )",
                       R"(
    graph(%x: float32[2, 8]):
      %0: float32[2, 8] = aten.gelu(%x)
      return %0
  )"));
}

TEST(Patterns, FindSiluAndKeepThePrecisionMarkOfAnyPart) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%x: float32[2, 8]):
      %gate = aten.sigmoid(%x) [autocast=off]
      %y = aten.mul.Tensor(%gate, %x)
      return %y
  )",
                       R"(
    graph(%x: float32[2, 8]):
      %0: float32[2, 8] = aten.silu(%x) [autocast=off]
      return %0
  )"));
}

TEST(Patterns, LeaveAGateOfAnotherTensor) {
  EXPECT_TRUE(leaves_unchanged(kPatterns, R"(
    graph(%x: float32[2, 8], %other: float32[2, 8]):
      %gate = aten.sigmoid(%other)
      %y = aten.mul.Tensor(%gate, %x)
      return %y
  )"));
}

TEST(Patterns, KeepASpellingOfHardswishThatIsToBeDifferentiated) {
  constexpr std::string_view kHardswish = R"(
    graph(%x: float32[2, 8]):
      %gate = aten.hardsigmoid(%x)
      %y = aten.mul.Tensor(%x, %gate)
      return %y
  )";
  EXPECT_TRUE(leaves_unchanged({rewrite_patterns_keeping_gradients}, kHardswish));
  EXPECT_TRUE(rewrites(kPatterns, kHardswish, R"(
    graph(%x: float32[2, 8]):
      %0: float32[2, 8] = aten.hardswish(%x)
      return %0
  )"));
}

TEST(Patterns, FindRmsNormWithItsWeight) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%x: float32[2, 16]):
      %squares = aten.pow.Tensor_Scalar(%x, 2)
      %mean = aten.mean.dim(%squares, [-1], True)
      %shifted = aten.add.Tensor(%mean, 0.5)
      %inverse = aten.rsqrt(%shifted)
      %normalized = aten.mul.Tensor(%x, %inverse)
      %y = aten.mul.Tensor(const float32[16] @weight, %normalized)
      return %y
  )",
                       R"(
    graph(%x: float32[2, 16]):
      %0: float32[2, 16] = aten.rms_norm(%x, normalized_shape=[16], weight=const float32[16] @weight, eps=0.5)
      return %0
  )"));
}

TEST(Patterns, FindLayerNormWithItsWeightAndBias) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%x: float32[2, 16]):
      %mean = aten.mean.dim(%x, [-1], True)
      %centered = aten.sub.Tensor(%x, %mean)
      %squares = aten.mul.Tensor(%centered, %centered)
      %variance = aten.mean.dim(%squares, [-1], True)
      %shifted = aten.add.Tensor(%variance, 0.5)
      %deviation = aten.sqrt(%shifted)
      %normalized = aten.div.Tensor(%centered, %deviation)
      %scaled = aten.mul.Tensor(%normalized, const float32[16] @weight)
      %y = aten.add.Tensor(%scaled, const float32[16] @bias)
      return %y
  )",
                       R"(
    graph(%x: float32[2, 16]):
      %0: float32[2, 16], %1: float32[2, 1], %2: float32[2, 1] = aten.native_layer_norm(%x, normalized_shape=[16], weight=const float32[16] @weight, bias=const float32[16] @bias, eps=0.5)
      return %0
  )"));
}

TEST(Patterns, FindAttentionWithAScaleAndABias) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%q: float32[1, 2, 5, 4], %k: float32[1, 2, 6, 4], %v: float32[1, 2, 6, 4], %bias: float32[5, 6]):
      %keys = aten.transpose.int(%k, -2, -1)
      %scores = aten.matmul(%q, %keys)
      %scaled = aten.div.Tensor(%scores, 2.0)
      %biased = aten.add.Tensor(%scaled, %bias)
      %weights = aten.softmax.int(%biased, -1)
      %y = aten.matmul(%weights, %v)
      return %y
  )",
                       R"(
    graph(%q: float32[1, 2, 5, 4], %k: float32[1, 2, 6, 4], %v: float32[1, 2, 6, 4], %bias: float32[5, 6]):
      %0: float32[1, 2, 5, 4] = taper.attention(%q, %k, %v, attn_mask=%bias, is_causal=False, scale=0.5, enable_gqa=False, fill=1.0, safe=False)
      return %0
  )"));
}

TEST(Patterns, ReadRepeatedHeadsOfKeysAndValuesInPlace) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%q: float32[1, 4, 5, 8], %kv: float32[1, 2, 5, 8]):
      %column = aten.unsqueeze(%kv, 2)
      %spread = aten.expand(%column, [1, 2, 2, 5, 8])
      %repeated = aten.reshape(%spread, [1, 4, 5, 8])
      %y = aten.scaled_dot_product_attention(%q, %repeated, %repeated, is_causal=True)
      return %y
  )",
                       R"(
    graph(%q: float32[1, 4, 5, 8], %kv: float32[1, 2, 5, 8]):
      %0: float32[1, 4, 5, 8] = taper.attention(%q, %kv, %kv, is_causal=True, enable_gqa=True, fill=0.0, safe=True)
      return %0
  )"));
}

TEST(Patterns, ComputeEachHalfOfARotaryEmbeddingApart) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%x: float32[3, 4], %cos: float32[3, 4], %sin: float32[3, 4]):
      %first = aten.slice.Tensor(%x, 1, 0, 2)
      %second = aten.slice.Tensor(%x, 1, 2, 4)
      %negated = aten.neg(%second)
      %rotated = aten.cat([%negated, %first], 1)
      %a = aten.mul.Tensor(%x, %cos)
      %b = aten.mul.Tensor(%rotated, %sin)
      %y = aten.add.Tensor(%a, %b)
      return %y
  )",
                       R"(
    graph(%x: float32[3, 4], %cos: float32[3, 4], %sin: float32[3, 4]):
      %0: float32[3, 2] = aten.slice.Tensor(%x, dim=1, start=0, end=2)
      %1: float32[3, 2] = aten.slice.Tensor(%x, dim=1, start=2, end=4)
      %2: float32[3, 2] = aten.neg(%1)
      %3: float32[3, 2] = aten.slice.Tensor(%x, dim=-1, start=0, end=2)
      %4: float32[3, 2] = aten.slice.Tensor(%cos, dim=-1, start=0, end=2)
      %5: float32[3, 2] = aten.mul.Tensor(%3, %4)
      %6: float32[3, 2] = aten.slice.Tensor(%sin, dim=-1, start=0, end=2)
      %7: float32[3, 2] = aten.mul.Tensor(%2, %6)
      %8: float32[3, 2] = aten.add.Tensor(%5, %7)
      %9: float32[3, 2] = aten.permute(%8, dims=[0, 1])
      %10: float32[3, 2] = aten.slice.Tensor(%x, dim=-1, start=2, end=4)
      %11: float32[3, 2] = aten.slice.Tensor(%cos, dim=-1, start=2, end=4)
      %12: float32[3, 2] = aten.mul.Tensor(%10, %11)
      %13: float32[3, 2] = aten.slice.Tensor(%sin, dim=-1, start=2, end=4)
      %14: float32[3, 2] = aten.mul.Tensor(%0, %13)
      %15: float32[3, 2] = aten.add.Tensor(%12, %14)
      %16: float32[3, 2] = aten.permute(%15, dims=[0, 1])
      %17: float32[3, 4] = aten.cat([%9, %16], dim=-1)
      %18: float32[3, 4] = aten.movedim.intlist(%17, source=[0, 1], destination=[0, 1])
      return %18
  )"));
}

TEST(Patterns, MakeOneReshapeOfTwo) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%x: float32[2, 6]):
      %a = aten.reshape(%x, [12])
      %b = aten.reshape(%a, [3, 4])
      %y = aten.neg(%b)
      return %y
  )",
                       R"(
    graph(%x: float32[2, 6]):
      %0: float32[3, 4] = aten.reshape(%x, shape=[3, 4])
      %1: float32[3, 4] = aten.neg(%0)
      return %1
  )"));
}

TEST(Patterns, ExtendAnEarlierConcatenation) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%a: float32[2], %b: float32[2]):
      %two = aten.cat([%a, %b])
      %c = aten.tanh(%two)
      %three = aten.cat([%a, %b, %c])
      return %three
  )",
                       R"(
    graph(%a: float32[2], %b: float32[2]):
      %0: float32[4] = aten.cat([%a, %b])
      %1: float32[4] = aten.tanh(%0)
      %2: float32[8] = aten.cat([%0, %1])
      return %2
  )"));
}

TEST(Patterns, MakeALinearLayerOfABatchedMatmulWithOneWeight) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%x: float32[2, 3, 4]):
      %repeated = aten.expand(const float32[4, 5], [2, 4, 5])
      %y = aten.bmm(%x, %repeated)
      return %y
  )",
                       R"(
    graph(%x: float32[2, 3, 4]):
      %0: float32[5, 4] = aten.t(const float32[4, 5])
      %1: float32[2, 3, 5] = aten.linear(%x, %0)
      return %1
  )"));
}

TEST(Patterns, KeepTheDimensionOfARowSumSoThatItCanBeFused) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%x: float32[2, 8]):
      %e = aten.exp(%x)
      %y = aten.sum.dim_IntList(%e, [1])
      return %y
  )",
                       R"(
    graph(%x: float32[2, 8]):
      %0: float32[2, 8] = aten.exp(%x)
      %1: float32[2, 1] = aten.sum.dim_IntList(%0, dim=[-1], keepdim=True)
      %2: float32[2] = aten.squeeze.dim(%1, dim=-1)
      return %2
  )"));
}

TEST(Patterns, QuantizeBeforeAMaxPool) {
  EXPECT_TRUE(rewrites(kPatterns, R"(
    graph(%x: float32[1, 2, 4, 4]):
      %pooled = aten.max_pool2d(%x, [2, 2])
      %y = quantized_decomposed.quantize_per_tensor(%pooled, 0.125, 128, 0, 255, uint8)
      return %y
  )",
                       R"(
    graph(%x: float32[1, 2, 4, 4]):
      %0: uint8[1, 2, 4, 4] = quantized_decomposed.quantize_per_tensor(%x, scale=0.125, zero_point=128, quant_min=0, quant_max=255, dtype=uint8)
      %1: uint8[1, 2, 2, 2] = taper.max_pool(%0, kernel_size=[2, 2], stride=[], padding=[0, 0], dilation=[1, 1], ceil_mode=False)
      return %1
  )"));
}

TEST(Patterns, MakeSignedBytesUnsigned) {
  EXPECT_TRUE(rewrites({decompose, fold_constants, rewrite_patterns, remove_dead_code}, R"(
    graph(%x: float32[2, 8]):
      %bytes = quantized_decomposed.quantize_per_tensor(%x, 0.125, 3, -128, 127, int8)
      %y = quantized_decomposed.dequantize_per_tensor(%bytes, 0.125, 3, -128, 127, int8)
      return %y
  )",
                       R"(
    graph(%x: float32[2, 8]):
      %0: uint8[2, 8] = quantized_decomposed.quantize_per_tensor(%x, scale=0.125, zero_point=131, quant_min=0, quant_max=255, dtype=uint8)
      %1: float32[2, 8] = taper.dequantize_bytes(%0, const float64[] {0.125}, zero=const int32[] {131}, dtype=float32)
      return %1
  )"));
}

}  // namespace
}  // namespace taper::detail
