#include "compiler/passes.h"
#include "graph/capture.h"

namespace taper::detail {

void inline_thin_operators(Graph& graph) {
  const auto is_thin = [](const Op& op) { return op.has(Tag::thin); };
  Values original;  // By new symbol: the result of the inlined node that it stands for.
  rewrite(graph, [&](Node& node, std::vector<Node>& nodes, Values& replacements) {
    const size_t first_node = nodes.size();
    const int64_t first_symbol = graph.symbol_count();
    Values results;
    if (!is_thin(*node.op) || !Capture(graph, nodes, is_thin).try_inline(*node.op, node.inputs, results))
      return nodes.push_back(std::move(node));
    // A new result takes the old one's place, which knows its pinned order and which sizes are fixed.
    original.resize(graph.symbol_count());
    for (size_t i = 0; i < std::min(node.outputs.size(), results.size()); ++i) {
      const Symbol old = symbol_of(node.outputs[i]);
      if (old == kNoSymbol) continue;
      if (symbol_of(results[i]) >= first_symbol)
        original[symbol_of(results[i])] = node.outputs[i];
      else
        replacements[old] = results[i];
    }
    for (Node& added : std::span(nodes).subspan(first_node)) {
      substitute_all(added.inputs, original);
      substitute_all(added.outputs, original);
      added.module = node.module;
    }
  });
}

}  // namespace taper::detail
