#include "formats/pt2/modes.h"

#include "op_args.h"

namespace taper::detail {
namespace {

bool mentions(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(
      words, [&](std::string_view word) { return text.find(word) != std::string_view::npos; });
}

int occurrences(std::string_view text, std::string_view word) {
  int count = 0;
  for (size_t at = text.find(word); at != std::string_view::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

// A traceback shows only the functions named forward, each with the line that it was running.
constexpr std::string_view kForwardFrame = ", in forward";

// Whether the traceback has a line that calls Function.apply(), and then a frame of a forward().
bool shows_apply(const NodeOrigin& origin) {
  return origin.traceback.find(kForwardFrame, origin.traceback.find(".apply(")) != std::string_view::npos;
}

// Whether the last frame is in an installed package. In an archive that Taper wrote, such a file's path is
// relative and starts at the package, and any other file has only its name.
bool ends_in_a_package(std::string_view traceback) {
  std::string_view file = traceback.substr(0, traceback.rfind("\", line "));
  file.remove_prefix(file.rfind('"') + 1);
  const bool is_absolute = file.starts_with('/') || mentions(file, {":"});
  return is_absolute ? mentions(file, {"site-packages", "dist-packages"}) : mentions(file, {"/", "\\"});
}

// A traceback hides a call of apply() that a helper function made. What gives it away is one more frame named
// forward than can be explained by the modules' calls, by direct calls of forward(), and by export's
// wrappers.
bool shows_stray_forward(const NodeOrigin& origin) {
  const std::string_view traceback = origin.traceback;
  if (origin.modules.empty() || ends_in_a_package(traceback)) return false;
  int explained = occurrences(origin.modules, ";") + 1;
  for (const std::string_view call : {".forward(", "._export_root(", "<eval_with_key>"})
    explained += occurrences(traceback, call);
  return occurrences(traceback, kForwardFrame) > explained;
}

bool names_stochastic_depth(std::string_view module) {
  return mentions(module, {"stochastic_depth", "drop_path", "droppath", "drop_block"});
}

bool any_node(const Graph& graph, FunctionRef<bool(const Node&)> test) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    if (node.op) return test(node);
    return std::ranges::any_of(node.blocks, [&](const Graph& block) { return any_node(block, test); });
  });
}

// Returns nothing if the operator has no such argument, or if the argument is None.
std::optional<double> number_argument(const Node& node, const char* name) {
  const int i = node.op->find(name);
  if (i < 0 || !node.inputs[i].is<Scalar>()) return std::nullopt;
  return node.inputs[i].get<Scalar>().example_().to<double>();
}

bool has_statistics(const Node& node) {
  return node.op->find("running_mean") >= 0 && !node.input("running_mean").is_none();
}

// Returns whether a node's flag says training mode. Returns nothing if no flag changes the node's result.
std::optional<bool> mode_of(const Node& node) {
  const auto is_set = [&](const char* name) { return number_argument(node, name).value_or(0) != 0; };
  if (is_set("dropout_p")) return true;
  if (number_argument(node, "train") && (is_set("p") || is_set("dropout"))) return is_set("train");
  if (node.op == &op_rrelu::op) return is_set("training");
  if (has_statistics(node)) return is_set("training") || is_set("use_input_stats");
  return std::nullopt;
}

bool draws_a_mask(const Node& node) {
  return is_random(node) && (mentions(node.op->name, {"bernoulli"}) || names_stochastic_depth(node.module));
}

bool shows_eval(const Graph& graph) {
  return any_node(graph, [](const Node& node) { return mode_of(node) == false; });
}

// Whether the graph has dropout, batch norm or stochastic depth in training mode.
bool shows_training(const Graph& graph) {
  if (any_node(graph, [](const Node& node) { return mode_of(node) == true; })) return true;
  return !shows_eval(graph) && any_node(graph, &draws_a_mask);
}

// transformers gives the dropout after an attention's softmax the rate 0 in eval mode.
bool has_attention_with_idle_dropout(const Graph& graph) {
  std::set<Symbol> probabilities;
  for (const Node& node : graph.nodes) {
    if (!node.op || node.inputs.empty() || node.outputs.empty()) continue;
    const bool reads_them = probabilities.contains(symbol_of(node.inputs[0]));
    if (reads_them && node.op == &op_dropout::op && number_argument(node, "p") == 0.0) return true;
    if (mentions(node.op->name, {"softmax"}) ||
        (reads_them && mentions(node.op->name, {"::to.", "::type_as"})))
      probabilities.insert(symbol_of(node.outputs[0]));
  }
  return false;
}

// Returns why a graph of eval mode cannot be trained as its module would be, or an empty string if it can.
std::string training_refusal(const ModeEvidence& evidence, const Graph& graph) {
  const auto is_attention = [](const Node& node) { return node.op->find("dropout_p") >= 0; };
  // With momentum=None, a batch norm passes 0 in eval mode, and 1 over its count of batches in training.
  const auto is_cumulative = [](const Node& node) {
    return has_statistics(node) && number_argument(node, "momentum") == 0.0;
  };
  std::vector<std::string> lost;
  if (evidence.is_decomposed && (evidence.may_have_dropout || !evidence.has_metadata))
    lost.emplace_back("dropout");
  if (evidence.has_attention || any_node(graph, is_attention) || has_attention_with_idle_dropout(graph))
    lost.emplace_back("attention dropout");
  if (evidence.has_stochastic_depth) lost.emplace_back("stochastic depth");
  if (any_node(graph, is_cumulative)) lost.emplace_back("a batch norm's cumulative average");
  if (lost.empty()) return "";
  return format(
      "the model was exported in eval mode, which leaves no trace of {}. Export it with taper.export, which "
      "keeps both modes, or after .train()",
      join(lost, " or "));
}

// Returns the names of the weights and inputs whose gradients pass through any of `values`.
std::set<std::string> sources_of(const std::vector<Symbol>& values, const Exported& model) {
  std::vector<bool> is_source(model.graph.symbol_count());
  for (const Symbol symbol : values) is_source[symbol] = true;
  for (auto node = model.graph.nodes.rbegin(); node != model.graph.nodes.rend(); ++node) {
    bool passes_gradient = false;
    for (const Value& output : node->outputs) {
      for_tensors(output, [&](const Tensor& t) {
        passes_gradient |= is_source[symbol_of(t)] && !is_integral(t.dtype());
      });
    }
    if (passes_gradient && !(node->op && node->op->has(Tag::no_gradient)))
      for_symbols(node->inputs, [&](Symbol symbol) { is_source[symbol] = true; });
  }
  std::set<std::string> names;
  const std::vector<std::string> inputs = model.signature.input_names();
  for (size_t i = 0; i < model.graph.inputs.size(); ++i) {
    if (!is_source[symbol_of(model.graph.inputs[i])]) continue;
    names.insert(i < model.weights.size() ? model.weights[i].name : inputs[i - model.weights.size()]);
  }
  return names;
}

}  // namespace

void ModeEvidence::note_node(const Node& node, const NodeOrigin& origin) {
  const std::string_view function = origin.function;
  has_metadata = has_metadata || !function.empty();
  has_attention = has_attention || mentions(function, {"attention"});
  may_have_dropout = may_have_dropout || mentions(function, {"dropout", "rrelu", ".lstm", ".gru", ".rnn_"});
  if (shows_apply(origin)) {
    cause = "it passes through an autograd.Function, whose backward() an export cannot hold";
  } else if (shows_stray_forward(origin)) {
    cause =
        "it passes through a forward() that may be an autograd.Function's, whose backward() an export cannot "
        "hold. Export the model with taper.export, which checks its gradients";
  } else if (is_decomposed && mentions(function, {"set_grad_enabled"})) {
    cause = "run_decompositions() dissolved a no_grad block. Export the model without that call";
  } else {
    return;
  }
  for_symbols(node.outputs, [&](Symbol symbol) { with_lost_gradient.push_back(symbol); });
}

void ModeEvidence::note_program(const Json& root) {
  const std::optional<Json> verifiers = root.find("verifiers");
  for (const Json& verifier : verifiers ? verifiers->items() : std::vector<Json>())
    is_decomposed = is_decomposed || verifier.string() == "ATEN";
  // A module that does nothing in eval mode leaves no node, but its name is still listed.
  for (const Json& module : root["graph_module"]["module_call_graph"].items()) {
    const std::optional<Json> name = module.find("fqn");
    has_stochastic_depth = has_stochastic_depth || (name && names_stochastic_depth(name->string()));
    may_have_dropout = may_have_dropout || (name && mentions(name->string(), {"drop"}));
  }
}

void warn_of_training(Exported& model, bool starts_training) {
  constexpr std::string_view kRest =
      " in training mode, so dropout is random and batch norm uses each batch's statistics. For inference, "
      "call "
      ".eval() on the program, or on the module before export";
  std::erase_if(model.warnings, [&](const std::string& warning) { return warning.ends_with(kRest); });
  if (!starts_training) return;
  bool mode_matters = false;
  if (model.is_training)
    mode_matters = shows_training(model.graph);
  else if (model.training)
    mode_matters = shows_training(model.training->graph);
  else
    mode_matters = shows_eval(model.graph);  // train() will switch those flags.
  if (mode_matters)
    model.warnings.push_back(format("the model was {}{}", model.is_training ? "exported" : "saved", kRest));
}

void infer_modes(const ModeEvidence& evidence, Exported& out) {
  // Randomness that no flag explains may belong to training. The model is then taken to be in training mode,
  // so that eval() refuses and does not seem to turn the randomness off.
  out.is_training = shows_training(out.graph) || (!shows_eval(out.graph) && any_node(out.graph, &is_random));
  out.training_refusal = out.is_training ? "" : training_refusal(evidence, out.graph);
  if (!evidence.with_lost_gradient.empty())
    out.lost_gradients = {sources_of(evidence.with_lost_gradient, out), std::string(evidence.cause)};
}

}  // namespace taper::detail
