#include "compiler/passes.h"
#include "compiler/rewriter.h"
#include "graph/capture.h"

namespace taper::detail {

void decompose(Graph& graph) {
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    if (!needs_ref(*node.op, node.inputs)) return false;
    const auto ref = [&] {
      Values results;
      call_ref(*node.op, node.inputs, results);
      return results;
    };
    return rewriter.replace(node, ref, true);
  });
}

}  // namespace taper::detail
