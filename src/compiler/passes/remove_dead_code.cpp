// Removes the nodes whose results are never read, unless they have an effect. Drawing random numbers counts
// as one, since it changes what later nodes draw.
#include "compiler/passes/passes.h"
#include "graph/aliases.h"

namespace taper::detail {

void remove_dead_code(Graph& graph) {
  std::vector<bool> used(graph.symbol_count());
  const auto use = [&](Symbol symbol) { used[symbol] = true; };
  for_symbols(graph.outputs, use);
  std::vector<Node> kept;
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    Node& node = graph.nodes[i];
    bool is_needed = !node.op || node.op->has(Tag::effect | Tag::random) || writes(node);
    for_symbols(node.outputs, [&](Symbol symbol) { is_needed = is_needed || used[symbol]; });
    if (!is_needed) continue;
    for_symbols(node.inputs, use);
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
}

}  // namespace taper::detail
