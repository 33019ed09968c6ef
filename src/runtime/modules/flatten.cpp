#include "runtime/modules/flatten.h"

#include "graph/aliases.h"
#include "graph/pass.h"
#include "runtime/editing.h"
#include "runtime/modes.h"
#include "runtime/modules/cutting.h"
#include "runtime/modules/paths.h"
#include "runtime/modules/retrace.h"
#include "runtime/modules/tracing.h"

namespace taper::detail {
namespace {

// Makes the graph of one mode. Until lift_weights(), the graph's inputs are only the user's, and it holds the
// weights as constants.
class GraphFlattener {
 public:
  GraphFlattener(const ProgramSession& session, const ModuleTree& tree, const Front& front,
                 const FrontModule& root, const Changes& changes, std::vector<ModuleCall>& calls)
      : session_(session), tree_(tree), front_(front), root_(root), changes_(changes), calls_(calls) {}

  // `signature` is that mode's, and is made to fit the graph.
  Graph flatten(bool training, Signature& signature) && {
    const ModeScope in_mode(front_, root_, training);
    const std::unique_ptr<CallGraph> source = graph_in_modes(tree_.model, {training});
    const auto first_call = static_cast<int32_t>(calls_.size());
    for (const CallSpan& span : source->calls)
      calls_.push_back({span.path, span.caller < 0 ? -1 : span.caller + first_call});
    Graph cut = changes_.is_chained ? as_one_call(*source) : cut_graph(*source, -1, changes_).graph;
    graph_.pinned = cut.pinned;
    graph_.inputs = source->user_inputs();
    replace_inputs(cut, signature);

    for (Node node : cut.nodes) {
      if (node.call >= 0) node.call += first_call;
      if (is_live_call(node)) {
        inline_call(cut, node);
        continue;
      }
      with_advice_on_sizes([&] {
        if (retracer_.update(node)) graph_.nodes.push_back(std::move(node));
      });
    }
    set_outputs(cut.outputs, signature);
    bind_weights(cut);
    return std::move(graph_);
  }

 private:
  static Graph as_one_call(const CallGraph& source) {
    Graph graph = source.graph;
    graph.nodes = {Node{.inputs = source.user_inputs(), .outputs = graph.outputs}};
    return graph;
  }

  void replace_inputs(const Graph& cut, Signature& signature) {
    for (size_t i = 0; i < changes_.substitutes.size(); ++i) {
      const Tensor& substitute = changes_.substitutes[i];
      if (substitute.defined())
        retracer_.replace(cut.inputs[i], with_example(cut.inputs[i].get<Tensor>(), substitute, 0));
    }
    auto value = graph_.inputs.begin();
    for (Signature::Input& input : signature.inputs) {
      if (input.is_constant) continue;
      if (value->is<Tensor>()) {
        const Tensor old = value->get<Tensor>();
        *value = with_example(old, input.example.get<Tensor>(), old.impl_().dynamic_dims);
        retracer_.replace(old, *value);
      }
      input.example = *value++;
    }
  }

  void inline_call(const Graph& cut, const Node& call) {
    const FrontModule& module = call.module.empty() ? root_ : *changes_.live.at(call.module).module;
    TensorList arguments;
    for (const Value& input : retracer_.present(call.inputs)) {
      if (input.is<Tensor>()) arguments.push_back(input.get<Tensor>());
    }
    const std::string subject = format("'{}' cannot be traced into the program's graph", call.module);
    TracedCall traced = with_error_context(subject, [&] {
      try {
        return trace_call(front_, module, call.module, arguments, session_.device());
      } catch (const Error& error) {
        rethrow_if_interrupted(error);
        const auto is_input = [&](const Value& input) {
          return std::ranges::count(arguments, symbol_of(input),
                                    [](const Tensor& t) { return symbol_of(t); }) > 0;
        };
        if (std::ranges::none_of(graph_.inputs, is_input)) throw;
        fail("{}. If it takes an input of a new shape, call the program with one first", error.what());
      }
    });

    const auto first_call = static_cast<int32_t>(calls_.size());
    const auto renumbered = [&](int32_t inner) { return inner < 0 ? call.call : inner + first_call; };
    for (const ModuleCall& inner : traced.calls) calls_.push_back({inner.path, renumbered(inner.caller)});
    Values table(traced.graph.symbol_count());
    for (size_t i = 0; i < arguments.size(); ++i) table[symbol_of(traced.graph.inputs[i])] = arguments[i];
    for (Node& node : traced.graph.nodes) {
      substitute_all(node.inputs, table);
      define_anew(node.outputs, traced.graph, graph_, table);
      node.call = renumbered(node.call);
      graph_.nodes.push_back(std::move(node));
    }
    substitute_all(traced.graph.outputs, table);
    const Values results = results_of_live_call(tree_, cut, call, as_tensors(traced.graph.outputs));
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].is<TensorList>())
        several_results_[symbol_of(call.outputs[i])] = results[i].get<TensorList>();
      else
        retracer_.replace(call.outputs[i], results[i]);
    }
  }

  void set_outputs(const Values& outputs, Signature& signature) {
    signature.output_sizes.resize(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      const auto several = several_results_.find(symbol_of(outputs[i]));
      if (several != several_results_.end()) return return_tuple(several->second, signature);
      const Value& output = graph_.outputs.emplace_back(retracer_.present(outputs[i]));
      const bool keeps_formulas =
          output.is<Tensor>() && output.get<Tensor>().dim() == outputs[i].get<Tensor>().dim() &&
          output.get<Tensor>().impl_().dynamic_dims == outputs[i].get<Tensor>().impl_().dynamic_dims;
      for (int64_t d = 0; d < std::ssize(signature.output_sizes[i]); ++d) {
        if (keeps_formulas && (!is_dynamic_dim(output.get<Tensor>(), d) ||
                               output.get<Tensor>().size(d) == outputs[i].get<Tensor>().size(d)))
          continue;
        signature.output_sizes[i].clear();
      }
    }
  }

  void return_tuple(const TensorList& results, Signature& signature) {
    check(signature.results.kind == Tree::Kind::leaf,
          "a module returns {} tensors in the place of one of the program's several results", results.size());
    graph_.outputs.assign(results.begin(), results.end());
    signature.results = {Tree::Kind::tuple, std::vector<Tree>(results.size()), {}};
    signature.output_sizes.assign(results.size(), {});
    signature.output_names.clear();
    for (size_t i = 0; i < results.size(); ++i) signature.output_names.push_back(format("output_{}", i));
  }

  void bind_weights(const Graph& cut) {
    const std::vector<Weight>& weights = tree_.model.weights;
    Values table(graph_.symbol_count());
    for (size_t i = 0; i < weights.size(); ++i) {
      if (std::ranges::count(changes_.absent, i) > 0) continue;
      table[symbol_of(cut.inputs[i])] = has_substitute(changes_.substitutes, i)
                                            ? changes_.substitutes[i]
                                            : session_.own_weights().handle(i);
    }
    for (Node& node : graph_.nodes) {
      substitute_all(node.inputs, table);
      for_symbols(node.inputs, [&](Symbol symbol) {
        for (const size_t i : changes_.absent) {
          check(symbol != symbol_of(cut.inputs[i]),
                "the exported graph reads '{}', which the program no longer has", weights[i].name);
        }
      });
    }
    substitute_all(graph_.outputs, table);
  }

  const ProgramSession& session_;
  const ModuleTree& tree_;
  const Front& front_;
  const FrontModule& root_;
  const Changes& changes_;
  std::vector<ModuleCall>& calls_;
  Graph graph_;
  Retracer retracer_;
  std::map<Symbol, TensorList> several_results_;
};

std::string weight_key(const Tensor& t) {
  return t.numel() > 0 ? view_key(t) : format("{}{}", t.dtype(), t.shape());
}

// Turns the tensors that the graphs hold into inputs. One that is none of the model's weights becomes one.
class WeightLifter {
 public:
  WeightLifter(Exported& model, const ProgramSession& session) : model_(model) {
    for (size_t i = 0; i < session.model().weights.size(); ++i) {
      Weight weight = session.model().weights[i];
      weight.tensor = session.own_weights().handle(i);
      exported_.try_emplace(weight_key(weight.tensor), weight);
    }
  }

  void lift(std::vector<Weight> weights) {
    for (Weight& weight : weights) add(std::move(weight));
    for (Graph* graph : graphs_of(model_)) {
      for (Node& node : graph->nodes) {
        if (node.op) for_written(node, [&](const Value& target) { check_may_write(target, node); });
        lift(node.inputs, *graph, node.module);
      }
      lift(graph->outputs, *graph, "");
    }
  }

 private:
  size_t add(Weight weight) {
    names_.insert(weight.name);
    const std::string key = weight_key(weight.tensor);
    return indices_.try_emplace(key, add_weight(model_, std::move(weight))).first->second;
  }

  void check_may_write(const Value& target, const Node& node) const {
    for_tensors(target, [&](const Tensor& t) {
      const bool is_unknown =
          !is_meta(t) && !indices_.contains(weight_key(t)) && !exported_.contains(weight_key(t));
      check(!is_unknown, "'{}' writes to a tensor that it did not compute. Make that tensor a buffer",
            node.module);
    });
  }

  // A layer that shared a weight with a replaced one gets it under a name of its own.
  Weight new_weight(const Tensor& t, const std::string& reader) const {
    const auto found = exported_.find(weight_key(t));
    Weight weight{child_path(reader, "lifted_tensor"), Weight::Kind::constant, bare(t)};
    if (found != exported_.end()) weight = found->second;
    if (weight.kind != Weight::Kind::constant) weight.name = child_path(reader, last_name(weight.name));
    const std::string stem = weight.name;
    for (int count = 1; names_.contains(weight.name); ++count) weight.name = format("{}_{}", stem, count);
    return weight;
  }

  void lift(Values& values, const Graph& graph, const std::string& reader) {
    for (Value& value : values) {
      for_tensors(value, [&](Tensor& t) {
        if (is_meta(t) || is_wrapped(t)) return;
        const auto found = indices_.find(weight_key(t));
        const size_t index = found == indices_.end() ? add(new_weight(t, reader)) : found->second;
        t = graph.inputs[index].get<Tensor>();
      });
    }
  }

  Exported& model_;
  std::map<std::string, Weight> exported_;  // These two are indexed by weight_key().
  std::map<std::string, size_t> indices_;
  std::set<std::string> names_;
};

// The gradients of a new module's weights pass where those of the old one's did.
void extend_lost_gradients(LostGradients& lost, const Changes& changes) {
  for (const auto& [path, live] : changes.live) {
    const auto is_in_module = [&](const std::string& name) { return is_within(name, path); };
    if (!live.module || std::ranges::none_of(lost.names, is_in_module)) continue;
    for (const Weight& weight : named_weights_of(*live.module))
      lost.names.insert(child_path(path, weight.name));
  }
}

void record_modules(Exported& model, const ModuleTree& tree, const Front& front, const FrontModule& root) {
  model.modules.clear();
  model.in_other_mode.clear();
  for_front_modules(root, "", [&](const FrontModule& module, const std::string& path) {
    model.modules.push_back({path, module.part ? tree.modules[*module.part].type : front.type_of(module)});
  });
  const ModuleTree flattened(model);
  for_front_modules(root, "", [&](const FrontModule& module, const std::string& path) {
    if (module.training != root.training && flattened.modules[*flattened.find(path)].has_modes)
      model.in_other_mode.insert(path);
  });
}

}  // namespace

Signature with_input_shapes(Signature signature, const std::map<size_t, Shape>& shapes) {
  for (const auto& [index, shape] : shapes) {
    const auto& old = signature.inputs[index].example.get<Tensor>();
    const Tensor example = allocate({shape, old.dtype(), dense_strides(shape, order_of(old))}, true);
    signature.inputs[index].example = with_example(old, example, old.impl_().dynamic_dims);
  }
  return signature;
}

void check_can_flatten(const FrontModule& root, const Changes& changes) {
  check(!root.is_altered, "the program's forward was replaced, which a graph cannot hold");
  // The hooks of a new or altered module are a part of what it computes, as that of weight_norm is.
  for_front_modules(root, "", [&](const FrontModule& module, const std::string& path) {
    const auto live = changes.live.find(path);
    const bool is_new = !module.part || (live != changes.live.end() && !live->second.is_only_hooked);
    check(
        is_new || !module.has_hooks,
        "{} has a hook, which a graph cannot hold. Remove the hook first, or save the program's state_dict()",
        path.empty() ? "the program" : "'" + path + "'");
  });
}

Exported flatten(const ProgramSession& session, const ModuleTree& tree, const Front& front,
                 const FrontModule& root, const Changes& changes,
                 const std::map<size_t, Shape>& input_shapes) {
  const EagerScope eagerly;
  const DispatchGuard guard(dispatch_state().for_internal_work());
  const Exported& source = session.model();
  Exported model = editable_model(session);
  model.weights.clear();
  model.calls.clear();
  model.training.reset();
  if (!input_shapes.empty()) model.sample_inputs = {};
  const auto flatten_mode = [&](bool training, Signature& signature) {
    signature = with_input_shapes(signature_in_mode(source, training), input_shapes);
    return GraphFlattener(session, tree, front, root, changes, model.calls).flatten(training, signature);
  };
  model.graph = flatten_mode(source.is_training, model.signature);
  extend_lost_gradients(model.lost_gradients, changes);
  // A new module may do more in training mode than set flags, so that mode gets a graph of its own.
  if (source.training || (!source.is_training && source.training_refusal.empty())) {
    TrainingGraph training{Graph(), Signature(),
                           source.training ? source.training->lost_gradients : source.lost_gradients};
    try {
      training.graph = flatten_mode(true, training.signature);
      extend_lost_gradients(training.lost_gradients, changes);
      model.training = std::move(training);
    } catch (const Error& error) {
      rethrow_if_interrupted(error);
      if (root.training) throw;
      model.training_refusal = format("in training mode, {}", error.what());
    }
  }
  WeightLifter(model, session).lift(named_weights_of(root));
  for (Graph* graph : graphs_of(model)) run_pass(*graph, "flatten_modules", [](Graph& /*unchanged*/) {});
  list_operators(model);
  record_modules(model, tree, front, root);
  return model;
}

}  // namespace taper::detail
