#include "runtime/state.h"

#include "graph/aliases.h"
#include "runtime/modes.h"

namespace taper::detail {
namespace {

Storages find_state(const Exported& model, const Graph& graph, const Aliases& aliases) {
  Storages written;
  for (size_t i = 0; i < model.weights.size(); ++i) {
    if (aliases.is_written(graph.inputs[i])) written.insert(storage_of(model.weights[i].tensor));
  }
  return written;
}

}  // namespace

Storages find_state(const Exported& model, const Graph& graph) {
  return find_state(model, graph, Aliases(graph));
}

StateLayout::StateLayout(const Exported& model) : is_input_written(model.signature.inputs.size()) {
  const auto add = [&](const Graph& graph) {
    const Aliases aliases(graph);
    in_any_mode.merge(find_state(model, graph, aliases));
    size_t graph_input = model.weights.size();
    for (size_t i = 0; i < is_input_written.size(); ++i) {
      if (model.signature.inputs[i].is_constant) continue;
      if (aliases.is_written(graph.inputs[graph_input])) is_input_written[i] = true;
      ++graph_input;
    }
  };
  add(model.graph);
  in_exported_mode = in_any_mode;
  const bool has_buffers =
      std::ranges::any_of(model.weights, [](const Weight& w) { return w.kind == Weight::Kind::buffer; });
  if (model.training)
    add(model.training->graph);
  else if (!model.is_training && has_buffers)
    add(graph_in_mode(model, true));
}

}  // namespace taper::detail
