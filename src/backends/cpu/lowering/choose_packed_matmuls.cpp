// The CPU's matmul kernels read a weight as panels that are a tile wide. The packing does the work of the
// weight's assemble_weight node too, so the assembled weight never exists in memory.
#include "backends/cpu/lowering/cpu_passes.h"
#include "backends/cpu/lowering/packed_matmuls.h"

namespace taper::detail {

void choose_packed_matmuls(Graph& graph) {
  const WeightAssemblies assemblies(graph);
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    const std::optional<FusedMatmul> matmul = match_fused_matmul(&node);
    const nodes::assemble_weight* assembly = matmul ? assemblies.find(matmul->weight) : nullptr;
    if (!matmul || !assembly) return false;
    nodes::pack_weight packing{
      .weights = assembly->weights, .scale = assembly->scale, .uneven = assembly->uneven};
    if (matmul->conv) packing.groups = matmul->conv->groups;
    set_packed_matmul(node, {.input = matmul->input,
                             .packed = add_weight_node(rewriter, make_node(packing)),
                             .weight_shape = matmul->weight.shape(),
                             .bias = matmul->bias,
                             .operands = matmul->operands,
                             .epilogue = matmul->epilogue,
                             .conv = matmul->conv});
    return false;
  });
}

}  // namespace taper::detail
