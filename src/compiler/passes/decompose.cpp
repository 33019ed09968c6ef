// Replaces operators with their refs, which define them by other operators. Later passes then see only a few
// primitives, however the model spelled its layers.
#include "compiler/passes/fused_matmuls.h"
#include "compiler/passes/passes.h"
#include "graph/capture.h"

namespace taper::detail {

void decompose(Graph& graph) { decompose_to(graph, Capture::Depth::kernels); }

void decompose_to(Graph& graph, Capture::Depth depth) {
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    // The dequantization of a weight must take the form that fold_constants() knows to leave alone.
    const bool is_fixed = node.op->has(Tag::no_gradient) && std::ranges::all_of(node.inputs, is_constant);
    const Capture::Depth here = is_fixed ? Capture::Depth::kernels : depth;
    if (prepares_weight(node) || !Capture::opens(here, *node.op, node.inputs)) return false;
    const auto ref = [&] {
      Values results;
      call_ref(*node.op, node.inputs, results);
      return results;
    };
    return rewriter.replace(node, ref, here);
  });
}

}  // namespace taper::detail
