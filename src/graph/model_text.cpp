#include "graph/model_text.h"

#include <algorithm>
#include <utility>

namespace taper::detail {
namespace {

std::vector<std::string> graph_input_names(const Exported& model) {
  std::vector<std::string> names;
  names.reserve(model.graph.inputs.size());
  for (const Weight& weight : model.weights) names.push_back(weight.name);
  for (std::string& name : model.signature.input_names()) names.push_back(std::move(name));
  return names;
}

}  // namespace

std::string print_exported_graph(const Exported& model) {
  return print_graph(model.graph, {.input_names = graph_input_names(model)});
}

PassLog::PassLog(const Exported& model) {
  const bool starts_training = model.starts_training.value_or(model.is_training);
  const Graph& graph = starts_training && model.training ? model.training->graph : model.graph;
  const std::vector<std::string> names = graph_input_names(model);
  for (size_t i = 0; i < std::min(names.size(), graph.inputs.size()); ++i)
    input_names_[symbol_of(graph.inputs[i])] = names[i];
  // Tied weights go by the first of their names.
  for (const Weight& weight : model.weights)
    options_.constant_names.emplace(view_key(weight.tensor), weight.name);
}

void PassLog::before_pass(std::string_view /*name*/, const Graph& graph) { text_before_ = print(graph); }

void PassLog::after_pass(std::string_view name, const Graph& graph) {
  std::string text = print(graph);
  if (text != text_before_) entries_.push_back({std::string(name), std::move(text)});
}

std::string PassLog::print(const Graph& graph) {
  options_.input_names.clear();
  for (const Value& input : graph.inputs) options_.input_names.push_back(input_names_[symbol_of(input)]);
  return print_graph(graph, options_);
}

}  // namespace taper::detail
