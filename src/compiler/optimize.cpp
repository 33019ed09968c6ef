#include "compiler/passes.h"

namespace taper::detail {

void optimize(Graph& graph) {
  // Inlining removes the idle dropouts and casts that would hide a safe write, and then the plain
  // forms are inlined in their turn.
  for (const auto pass : {inline_thin_operators, remove_mutation, inline_thin_operators, remove_dead_code,
                          fold_constants, choose_layouts, fuse_and_pack, remove_dead_code}) {
    pass(graph);
  }
}

void rewrite(Graph& graph, FunctionRef<void(Node&, std::vector<Node>&, Values&)> visit) {
  std::vector<Node> nodes;
  nodes.reserve(graph.nodes.size());
  Values replacements(graph.symbol_count());
  for (Node& node : graph.nodes) {
    substitute_all(node.inputs, replacements);
    node.op && !node.autocast ? visit(node, nodes, replacements) : nodes.push_back(std::move(node));
  }
  substitute_all(graph.outputs, replacements);
  graph.nodes = std::move(nodes);
}

}  // namespace taper::detail
