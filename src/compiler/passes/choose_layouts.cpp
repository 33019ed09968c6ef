// Unpins every value whose memory order nobody can observe, and drops the copies that only set an order.
//
// Packed convolutions write channels-last, and pointwise operators, pools, pads and concatenations keep the
// order that they are given. So once the values are unpinned, a whole network runs channels-last.
#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"
#include "graph/node_builder.h"

namespace taper::detail {
namespace {

void unpin_hidden_layouts(Graph& graph, const Aliases& aliases) {
  // A value that a decomposition made has no pin yet. If its layout is visible it needs one, or it would
  // follow its inputs into their new layouts.
  const auto update_pins = [&](const Values& values, bool is_from_decomposition) {
    for (const Value& value : values) {
      for_tensors(value, [&](const Tensor& t) {
        const bool has_required_order = graph.pinned[symbol_of(t)] || (is_from_decomposition && is_dense(t));
        graph.pinned[symbol_of(t)] = has_required_order && aliases.has_visible_layout(t);
      });
    }
  };
  update_pins(graph.inputs, false);
  for (const Node& node : graph.nodes) update_pins(node.outputs, node.origin && !may_alias(*node.op));
}

// The caller gets the strides that PyTorch would give.
void pin_outputs(Graph& graph, const Aliases& aliases) {
  const size_t count = std::min(graph.visible_outputs, graph.outputs.size());
  for (const Value& output : std::span(graph.outputs).first(count)) {
    if (!output.is<Tensor>() || is_constant(output)) continue;
    if (aliases.has_visible_layout(output) || aliases.reaches_input(output)) continue;
    graph.pinned[symbol_of(output)] = is_dense(output.get<Tensor>());
  }
}

// Whether the node is a clone, a contiguous() or the like, whose readers could as well read its input.
bool is_needless_copy(const Node& node, const Aliases& aliases) {
  if (!node.op->has(Tag::identity) || node.op->has(Tag::no_gradient) || !has_one_tensor_result(node))
    return false;
  return !aliases.may_change(self_of(node)) && !aliases.has_visible_layout(node.result()) &&
         !aliases.reaches_output(node.result());
}

}  // namespace

void choose_layouts(Graph& graph) {
  Rewriter rewriter(graph);
  unpin_hidden_layouts(graph, rewriter.aliases());
  pin_outputs(graph, rewriter.aliases());
  rewriter.run([&](Node& node) {
    if (!is_needless_copy(node, rewriter.aliases())) return false;
    rewriter.forward(node.result(), self_of(node));
    return true;
  });
}

}  // namespace taper::detail
