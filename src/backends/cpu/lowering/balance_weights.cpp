// Chooses the weights that are packed for the paired kernel. For a constant weight, the choice does not
// go by the example's rows, so a model that was exported with a small example is as fast as any.
#include "backends/cpu/kernels/convolution/convolution.h"
#include "backends/cpu/lowering/cpu_passes.h"
#include "backends/cpu/lowering/packed_matmuls.h"

namespace taper::detail {

namespace {

// Returns a balanced packing of the same weights if that is faster for a matmul of that shape, and else
// `packed`.
Tensor balanced_if_faster(Rewriter& rewriter, const Packings& packings, const Tensor& packed,
                          const cpu::GemmShape& shape) {
  const nodes::pack_weight* packing = packings.find(packed);
  if (!packing) return packed;
  // A weight that is trained is packed on each call.
  const bool repays = is_constant(packing->weights) ? cpu::repays_balancing_rows(shape.k, shape.n)
                                                    : cpu::repays_balancing_both(shape);
  if (!repays) return packed;
  nodes::pack_weight balanced = *packing;
  balanced.balanced = true;
  return add_weight_node(rewriter, make_node(balanced));
}

}  // namespace

void balance_weights(Graph& graph) {
  if (!cpu::kernels().paired_micro_kernel()) return;
  const Packings packings(graph);
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    if (std::optional<PackedMatmul> matmul = match_packed_matmul(&node)) {
      const auto convolution = match<nodes::packed_convolution>(node);
      const Tensor& result = node.result();
      // On a tiny example's image, most taps of any convolution fall on the padding.
      if (convolution && (is_static(result, -1) || std::ranges::max(convolution->conv.dilation) > 1) &&
          cpu::has_sparse_taps(example_convolution(*convolution, result)))
        return false;
      const Shape& weight = matmul->weight_shape;
      const cpu::GemmShape shape{.m = node.result().numel() / std::max<int64_t>(weight[0], 1),
                                 .n = weight[0] / (matmul->conv ? matmul->conv->groups : 1),
                                 .k = product(weight.slice(1, weight.size()))};
      matmul->packed = balanced_if_faster(rewriter, packings, matmul->packed, shape);
      set_packed_matmul(node, *matmul);
    } else if (auto fused = match<nodes::expanded_depthwise>(node)) {
      // The two weights must have panels of one width.
      if (fused->packed.size(3) != cpu::kernels().max_panel_width) return false;
      const int64_t inputs = fused->input.size(1);
      const cpu::GemmShape shape{fused->input.numel() / std::max<int64_t>(inputs, 1), fused->conv.groups,
                                 inputs};
      fused->expansion_packed = balanced_if_faster(rewriter, packings, fused->expansion_packed, shape);
      set_call(node, *fused);
    }
    return false;
  });
}

}  // namespace taper::detail
