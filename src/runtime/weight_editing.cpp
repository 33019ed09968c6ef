#include "runtime/weight_editing.h"

#include <map>

#include "runtime/editing.h"

namespace taper::detail {

void for_each_mode(Exported& model, FunctionRef<void(bool training)> body) {
  body(false);
  if (!model.training) return;
  std::swap(model.graph, model.training->graph);
  body(true);
  std::swap(model.graph, model.training->graph);
}

Tensor append_node(Graph& graph, Node node, uint64_t dynamic_dims, const std::string& module) {
  node.outputs.clear();
  call_meta(*node.op, examples_of(node.inputs), node.outputs);
  Tensor result = graph.add_tensor(node.result(), dynamic_dims);
  node.outputs = {result};
  node.module = module;
  node.sources = source_info_of(node, nullptr);
  graph.nodes.push_back(std::move(node));
  return result;
}

std::vector<bool> find_read_weights(Exported& model) {
  std::vector<bool> is_read(model.weights.size());
  for (const Graph* graph : graphs_of(model)) {
    std::vector<bool> has_reader(graph->symbol_count());
    const auto note = [&](Symbol symbol) { has_reader[symbol] = true; };
    for (const Node& node : graph->nodes) for_symbols(node.inputs, note);
    for_symbols(graph->outputs, note);
    for (size_t i = 0; i < is_read.size(); ++i) {
      if (has_reader[symbol_of(graph->inputs[i])]) is_read[i] = true;
    }
  }
  return is_read;
}

void drop_unread_weights(Exported& model, const std::vector<bool>& was_read) {
  const std::vector<bool> is_read = find_read_weights(model);
  // This goes by storage, so that a tied weight is dropped under all its names or none.
  std::map<const Storage*, bool> is_needed;
  for (size_t i = 0; i < model.weights.size(); ++i) {
    if (is_read[i] || (i < was_read.size() && was_read[i]))
      is_needed[storage_of(model.weights[i].tensor)] |= is_read[i];
  }
  remove_weights(model, [&](size_t i) {
    const auto found = is_needed.find(storage_of(model.weights[i].tensor));
    return found != is_needed.end() && !found->second;
  });
}

}  // namespace taper::detail
