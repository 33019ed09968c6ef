#include "runtime/modes.h"

#include "graph/aliases.h"
#include "graph/node_builder.h"

namespace taper::detail {
namespace {

constexpr std::string_view kApproximate =
    "To go on without what the export lost, load it with approximate_training";
constexpr std::string_view kCounter = "num_batches_tracked";

// Rewrites one graph for the other mode, by setting the flags of dropout and of the norms.
class ModeSwitcher {
 public:
  // `weight_names` has a name for each of the graph's inputs that is a weight.
  ModeSwitcher(Graph& graph, std::map<Symbol, std::string> weight_names, bool training,
               FunctionRef<bool(const Node&)> is_switched)
      : graph_(graph),
        weight_names_(std::move(weight_names)),
        training_(training),
        is_switched_(is_switched) {
    for (const Value& input : graph.inputs) {
      const std::string name = weight_name(input);
      if (name.ends_with(kCounter)) counters_[name] = input;
    }
  }

  void run() {
    std::vector<Node> nodes = std::exchange(graph_.nodes, {});
    for (Node& node : nodes) {
      for (Graph& block : node.blocks)
        ModeSwitcher(block, names_in_block(node, block), training_, is_switched_).run();
      if (node.op && is_switched_(node)) {
        switch_dropout(node);
        switch_norm(node);
        check_is_deterministic_in_eval(node);
      }
      graph_.nodes.push_back(std::move(node));
    }
  }

 private:
  static bool has(const Node& node, const char* parameter) { return node.op->find(parameter) >= 0; }

  std::string weight_name(const Value& value) const {
    const auto found = weight_names_.find(symbol_of(value));
    return found == weight_names_.end() ? "" : found->second;
  }

  // A block's last inputs are the last operands of its node.
  std::map<Symbol, std::string> names_in_block(const Node& node, const Graph& block) const {
    std::map<Symbol, std::string> names;
    for (size_t i = 1; i <= std::min(block.inputs.size(), node.inputs.size()); ++i)
      names[symbol_of(block.inputs[block.inputs.size() - i])] =
          weight_name(node.inputs[node.inputs.size() - i]);
    return names;
  }

  void switch_dropout(Node& node) const {
    if (has(node, "train") && (has(node, "p") || has(node, "dropout"))) node.input("train") = training_;
    if (node.op->name.starts_with("aten::rrelu")) node.input("training") = training_;
    if (has(node, "dropout_p") && !training_) node.input("dropout_p") = 0.0;
  }

  // A batch norm in training mode also counts its batches, in a node of its own.
  void switch_norm(Node& node) {
    const bool is_addition = node.op == &form_add__Tensor || node.op == &op_add_Tensor::op;
    if (!training_ && is_addition && weight_name(self_of(node)).ends_with(kCounter))
      node.input("other") = wrap(0);
    if (!has(node, "running_mean") || node.input("running_mean").is_none() || has(node, "save_mean")) return;

    // Only a norm module has a counter beside its statistics. Statistics without one are frozen for good.
    const std::string name = weight_name(node.input("running_mean"));
    const auto counter = counters_.find(name.substr(0, name.rfind('.') + 1) + std::string(kCounter));
    if (training_ && counter == counters_.end()) return;

    const bool is_instance_norm = has(node, "use_input_stats");
    if (const auto norm = match<nodes::_native_batch_norm_legit_no_training>(node)) {
      set_call(node, nodes::native_batch_norm{.input = norm->input,
                                              .weight = norm->weight,
                                              .bias = norm->bias,
                                              .running_mean = norm->running_mean,
                                              .running_var = norm->running_var,
                                              .training = training_,
                                              .momentum = norm->momentum,
                                              .eps = norm->eps});
    }
    node.input(is_instance_norm ? "use_input_stats" : "training") = training_;
    // Results 1 and 2 are the batch's statistics, whose shapes depend on the mode.
    node.outputs.resize(std::min<size_t>(node.outputs.size(), 5));
    for (size_t i = 1; i < std::min<size_t>(node.outputs.size(), 3); ++i) node.outputs[i] = Value();
    if (training_ && !is_instance_norm) {
      const Value& count = counter->second;
      Node counting{&form_add__Tensor, {count, wrap(1), 1}, {graph_.add_tensor(count.get<Tensor>(), 0)}};
      counting.module = node.module;
      counting.call = node.call;
      graph_.nodes.push_back(std::move(counting));
    }
  }

  void check_is_deterministic_in_eval(const Node& node) const {
    if (!training_ && is_random(node)) {
      fail(
          "eval() would leave the model random: it draws numbers with {}{}, which has no flag to turn it "
          "off. That is how stochastic depth is exported in training mode. Export the model with "
          "taper.export, or after .eval()",
          node.op->name, node.module.empty() ? "" : " in " + node.module);
    }
  }

  Graph& graph_;
  std::map<Symbol, std::string> weight_names_;
  std::map<std::string, Value> counters_;  // Each norm's count of batches, by its name.
  bool training_;
  FunctionRef<bool(const Node&)> is_switched_;
};

}  // namespace

Graph graph_in_mode(const Exported& model, bool training) {
  if (training && model.training) return model.training->graph;
  Graph graph = model.graph;
  if (training != model.is_training) switch_mode(graph, model, [](const Node&) { return true; });
  return graph;
}

void switch_mode(Graph& graph, const Exported& model, FunctionRef<bool(const Node&)> is_switched) {
  std::map<Symbol, std::string> names;
  for (size_t i = 0; i < model.weights.size(); ++i) names[symbol_of(graph.inputs[i])] = model.weights[i].name;
  ModeSwitcher(graph, std::move(names), !model.is_training, is_switched).run();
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
