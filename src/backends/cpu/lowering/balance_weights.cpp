// Chooses the weights that are packed for the paired kernel. The choice goes by a weight's sizes alone, so it
// is the same whatever example the model was exported with.
#include "backends/cpu/kernels/convolution/convolution.h"
#include "backends/cpu/lowering/cpu_passes.h"
#include "backends/cpu/lowering/packed_matmuls.h"

namespace taper::detail {

void balance_weights(Graph& graph) {
  if (!cpu::kernels().paired_micro_kernel()) return;
  const Packings packings(graph);
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    std::optional<PackedMatmul> matmul = match_packed_matmul(&node);
    const nodes::pack_weight* packing = matmul ? packings.find(matmul->packed) : nullptr;
    if (!matmul || !packing) return false;
    const Shape& weight = matmul->weight_shape;
    const int64_t groups = matmul->conv ? matmul->conv->groups : 1;
    const cpu::GemmShape shape{.m = matmul->input.numel() / std::max<int64_t>(weight[1] * groups, 1),
                               .n = weight[0] / groups,
                               .k = product(weight.slice(1, weight.size()))};
    // A weight that is trained is packed on each call.
    const bool is_fixed = is_constant(packing->weights);
    if (is_fixed ? !cpu::repays_balancing_rows(shape.k, shape.n) : !cpu::repays_balancing_both(shape))
      return false;
    nodes::pack_weight balanced = *packing;
    balanced.balanced = true;
    matmul->packed = add_weight_node(rewriter, make_node(balanced));
    set_packed_matmul(node, *matmul);
    return false;
  });
}

}  // namespace taper::detail
