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

State::State(const Exported& model) : is_input_written(model.signature.inputs.size()) {
  const auto add = [&](const Graph& graph) {
    const Aliases aliases(graph);
    all.merge(find_state(model, graph, aliases));
    for (size_t i = 0, next = model.weights.size(); i < is_input_written.size(); ++i) {
      if (!model.signature.inputs[i].is_constant && aliases.is_written(graph.inputs[next++]))
        is_input_written[i] = true;
    }
  };
  add(model.graph);
  exported = all;
  const bool has_buffers =
      std::ranges::any_of(model.weights, [](const Weight& w) { return w.kind == Weight::Kind::buffer; });
  if (model.training)
    add(model.training->graph);
  else if (!model.is_training && has_buffers)
    add(graph_in_mode(model, true));
}

}  // namespace taper::detail
