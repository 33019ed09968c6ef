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
    if (prepares_weight(node) || !Capture::opens(depth, *node.op, node.inputs)) return false;
    const auto ref = [&] {
      Values results;
      call_ref(*node.op, node.inputs, results);
      return results;
    };
    return rewriter.replace(node, ref, depth);
  });
}

}  // namespace taper::detail
