// Packed convolutions write channels-last, and pointwise operators, pools, pads and joins keep the
// order that they are given. So once values are free, a whole network runs channels-last.
#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"

namespace taper::detail {

void choose_layouts(Graph& graph) {
  Rewriter rewriter(graph);
  const Aliases& aliases = rewriter.aliases();
  // A new value that a decomposition made has no pin yet, and would follow its inputs once they are free.
  const auto choose = [&](const Values& values, bool is_new) {
    for (const Value& value : values) {
      for_tensors(value, [&](const Tensor& t) {
        graph.pinned[symbol_of(t)] =
            (graph.pinned[symbol_of(t)] || (is_new && is_dense(t))) && aliases.has_visible_layout(t);
      });
    }
  };
  choose(graph.inputs, false);
  for (const Node& node : graph.nodes) choose(node.outputs, node.origin && !may_alias(*node.op));
  // The caller gets the strides that PyTorch would give.
  for (const Value& output :
       std::span(graph.outputs).first(std::min(graph.visible_outputs, graph.outputs.size()))) {
    if (!output.is<Tensor>() || is_constant(output) || aliases.has_visible_layout(output) ||
        aliases.reaches_input(output))
      continue;
    graph.pinned[symbol_of(output)] = is_dense(output.get<Tensor>());
  }

  rewriter.run([&](Node& node) {
    const bool idle = node.op->has(Tag::identity) && !node.op->has(Tag::no_gradient) &&
                      node.outputs.size() == 1 && node.outputs[0].is<Tensor>() &&
                      !aliases.may_change(node.inputs[0]) && !aliases.has_visible_layout(node.outputs[0]) &&
                      !aliases.reaches_output(node.outputs[0]);
    if (idle) rewriter.forward(node.outputs[0], node.inputs[0]);
    return idle;
  });
}

}  // namespace taper::detail
