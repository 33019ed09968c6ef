#include "runtime/modes.h"

#include "graph/aliases.h"
#include "op_args.h"

namespace taper::detail {
namespace {

constexpr std::string_view kApproximate =
    "To go on without what the export lost, load it with approximate_training";
constexpr std::string_view kCounter = "num_batches_tracked";

// `names` has those of the graph's inputs that are weights.
void switch_mode(Graph& graph, const std::map<Symbol, std::string>& names, bool training) {
  std::map<std::string, Value> counters;
  for (const Value& input : graph.inputs) {
    if (const auto name = names.find(symbol_of(input));
        name != names.end() && name->second.ends_with(kCounter))
      counters[name->second] = input;
  }
  const auto name_of = [&](const Value& value) {
    return names.contains(symbol_of(value)) ? names.at(symbol_of(value)) : "";
  };
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    for (Graph& block : node.blocks) {
      std::map<Symbol, std::string> inner;
      for (size_t i = 1; i <= std::min(block.inputs.size(), node.inputs.size()); ++i)
        inner[symbol_of(block.inputs[block.inputs.size() - i])] =
            name_of(node.inputs[node.inputs.size() - i]);
      switch_mode(block, inner, training);
    }
    const auto has = [&](const char* parameter) { return node.op && node.op->find(parameter) >= 0; };
    if (has("train") && (has("p") || has("dropout"))) node.input("train") = training;
    if (node.op && node.op->name.starts_with("aten::rrelu")) node.input("training") = training;
    if (has("dropout_p") && !training) node.input("dropout_p") = 0.0;
    if (!training && (node.op == &form_add__Tensor || node.op == &op_add_Tensor::op) &&
        name_of(node.inputs[0]).ends_with(kCounter))
      node.inputs[1] = wrap(0);
    if (has("running_mean") && !node.input("running_mean").is_none() && !has("save_mean")) {
      // Only a module has a counter. Statistics without one are frozen for good.
      const std::string name = name_of(node.input("running_mean"));
      const auto counter = counters.find(name.substr(0, name.rfind('.') + 1) + std::string(kCounter));
      const bool is_instance = has("use_input_stats");
      if (!training || counter != counters.end()) {
        if (node.op == &op__native_batch_norm_legit_no_training::op) {
          node.op = &op_native_batch_norm::op;
          node.inputs.insert(node.inputs.begin() + node.op->find("training"), false);
        }
        node.input(is_instance ? "use_input_stats" : "training") = training;
        node.outputs.resize(std::min<size_t>(node.outputs.size(), 5));
        for (size_t i = 1; i < std::min<size_t>(node.outputs.size(), 3); ++i)
          node.outputs[i] = Value();  // Their shapes change.
      }
      if (training && !is_instance && counter != counters.end())
        nodes.push_back({&form_add__Tensor,
                         {counter->second, wrap(1), 1},
                         {graph.add_tensor(counter->second.get<Tensor>(), 0)}});
    }
    if (!training && is_random(node)) {
      fail(
          "eval() would leave the model random: it draws numbers with {}{}, which has no flag to turn it "
          "off. That is "
          "how stochastic depth is exported in training mode. Export the model with taper.export, or after "
          ".eval()",
          node.op->name, node.module.empty() ? "" : " in " + node.module);
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
}

}  // namespace

Graph graph_in_mode(const Exported& model, bool training) {
  if (training && model.training) return model.training->graph;
  Graph graph = model.graph;
  if (training == model.is_training) return graph;
  std::map<Symbol, std::string> names;
  for (size_t i = 0; i < model.weights.size(); ++i) names[symbol_of(graph.inputs[i])] = model.weights[i].name;
  switch_mode(graph, names, training);
  return graph;
}

void check_mode(const Exported& model, bool training) {
  check(!training || model.training_refusal.empty() || model.approximate_training,
        "training would not be the model's own: {}. {}", model.training_refusal, kApproximate);
}

void check_gradients(const Exported& model, bool training, FunctionRef<bool(size_t)> requires_grad) {
  const LostGradients& lost =
      training && model.training ? model.training->lost_gradients : model.lost_gradients;
  if (lost.names.empty() || model.approximate_training) return;
  const std::vector<std::string> inputs = model.signature.input_names();
  for (size_t i = 0; i < model.graph.inputs.size(); ++i) {
    const std::string& name =
        i < model.weights.size() ? model.weights[i].name : inputs[i - model.weights.size()];
    check(!requires_grad(i) || !lost.names.contains(name),
          "the gradient of '{}' would not be the model's own: {}. {}", name, lost.reason, kApproximate);
  }
}

}  // namespace taper::detail
