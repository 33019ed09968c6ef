// The CPU's lowering passes, by the text of a graph before and after each.
#include "backends/cpu/kernels/matmul/packed_weight.h"
#include "backends/cpu/lowering/cpu_passes.h"
#include "base/text.h"
#include "compiler/passes/passes.h"
#include "graph/node_builder.h"
#include "support/pass_testing.h"

namespace taper::detail {
namespace {

// Every weight here has 64 output channels. This fills in the number and the width of its panels, which
// depend on the instruction set.
std::string with_panels(std::string_view text) {
  const int64_t width = cpu::panel_width(64);
  return replace_all(replace_all(text, "PANELS", std::to_string(64 / width)), "WIDTH", std::to_string(width));
}

// The passes that lead to packed matmuls, and then the given one.
PassFunctions after_packing(const std::function<void(Graph&)>& pass) {
  return {form_fused_matmuls, choose_packed_matmuls, remove_dead_code, pass, remove_dead_code};
}

TEST(ChoosePackedMatmuls, PacksMergedWeightsWithoutAssemblingThem) {
  EXPECT_TRUE(rewrites({form_fused_matmuls, merge_matmuls, choose_packed_matmuls, remove_dead_code}, R"(
    graph(%x: float32[2, 8]):
      %q = aten.linear(%x, const float32[32, 8] @q)
      %k = aten.linear(%x, const float32[32, 8] @k)
      %y = aten.mul.Tensor(%q, %k)
      return %y
  )",
                       with_panels(R"(
    graph(%x: float32[2, 8]):
      %0: float32[1, PANELS, 8, WIDTH] = taper.pack_weight([const float32[32, 8] @q, const float32[32, 8] @k])
      %1: float32[2, 64] = taper.packed_linear(%x, %0, weight_shape=[64, 8], bias=const float32[64])
      %2: float32[2, 32] = aten.slice.Tensor(%1, dim=-1, start=0, end=32)
      %3: float32[2, 32] = aten.slice.Tensor(%1, dim=-1, start=32, end=64)
      %4: float32[2, 32] = aten.mul.Tensor(%2, %3)
      return %4
  )")));
}

TEST(LowerLowPrecision, RoundsAWeightToBFloat16OnRequest) {
  const auto round_weights = [](Graph& graph) { lower_low_precision(graph, true); };
  EXPECT_TRUE(rewrites(after_packing(round_weights), R"(
    graph(%x: float32[2, 8]):
      %y = aten.linear(%x, const float32[64, 8] @weight)
      return %y
  )",
                       with_panels(R"(
    graph(%x: float32[2, 8]):
      %0: float32[1, PANELS, 4, WIDTH] = taper.pack_words([const float32[64, 8] @weight], dtype=bfloat16, groups=1)
      %1: float32[2, 64] = taper.low_precision_matmul(%x, %0, weight_shape=[64, 8], weight_dtype=bfloat16, round_input=True)
      return %1
  )"),
                       /*tolerance=*/0.02));
}

TEST(LowerLowPrecision, KeepsAValueBetweenTwoMatmulsInBFloat16WhereTheKernelReadsThat) {
  Graph graph = parse_graph(R"(
    graph(%x: float32[2, 8]):
      %a = aten.linear(%x, const float32[64, 8] @first)
      %b = aten.linear(%a, const float32[64, 64] @second)
      %y = aten.linear(%b, const float32[64, 64] @third)
      return %y, %b
  )")
                    .graph;
  for (const auto& pass : after_packing([](Graph& g) { lower_low_precision(g, true); })) pass(graph);
  std::vector<DType> results;
  for (const Node& node : graph.nodes) {
    if (calls<nodes::low_precision_matmul>(node)) results.push_back(node.result().dtype());
  }
  const bool has_kernel = cpu::kernels().default_micro_kernel(cpu::NumberFormat::bfloat16) != nullptr;
  EXPECT_EQ(results,
            std::vector({has_kernel ? DType::bfloat16 : DType::float32, DType::float32, DType::float32}));
}

void choose_for_float32(Graph& graph) { choose_convolutions(graph, /*round=*/false); }

TEST(ChooseConvolutions, TakesWinogradsMethodForManyChannelsAndPixels) {
  EXPECT_TRUE(rewrites(after_packing(choose_for_float32), R"(
    graph(%x: float32[1, 64, 32, 32]):
      %y = aten.convolution(%x, const float32[64, 64, 3, 3] @weight, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
      return %y
  )",
                       with_panels(R"(
    graph(%x: float32[1, 64, 32, 32]):
      %0: float32[1, PANELS, 2304, WIDTH] = taper.pack_weight([const float32[64, 64, 3, 3] @weight], side=4)
      %1: float32[1, 64, 32, 32] = taper.winograd_convolution(%x, %0, const float32[64, 64, 3, 3] @weight, padding=[1, 1], side=4)
      return %1
  )"),
                       /*tolerance=*/1e-3));
}

TEST(ChooseConvolutions, FusesAnExpansionIntoItsDepthwiseConvolution) {
  EXPECT_TRUE(rewrites(after_packing(choose_for_float32), R"(
    graph(%x: float32[1, 4, 6, 6]):
      %wide = aten.convolution(%x, const float32[64, 4, 1, 1] @expand, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
      %y = aten.convolution(%wide, const float32[64, 1, 3, 3] @depthwise, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 64)
      return %y
  )",
                       with_panels(R"(
    graph(%x: float32[1, 4, 6, 6]):
      %0: float32[1, PANELS, 4, WIDTH] = taper.pack_weight([const float32[64, 4, 1, 1] @expand])
      %1: float32[1, PANELS, 9, WIDTH] = taper.pack_weight([const float32[64, 1, 3, 3] @depthwise], groups=64)
      %2: float32[1, 64, 6, 6] = taper.expanded_depthwise(%x, %1, weight_shape=[64, 1, 3, 3], conv='stride=[1, 1], padding=[1, 1], dilation=[1, 1], groups=64', expansion_packed=%0, expansion_epilogue='(x0) {}')
      return %2
  )")));
}

}  // namespace
}  // namespace taper::detail
