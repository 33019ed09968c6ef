#include "runtime/executable.h"

#include "compiler/passes/passes.h"
#include "graph/pass.h"
#include "runtime/modes.h"
#include "runtime/weights/releasing.h"

namespace taper::detail {
namespace {

// Above this, comparing a session's state with the folded copy would cost more than folding gains.
constexpr int64_t kMaxFoldedStateBytes = int64_t{1} << 20;

// The optimizer reads weights on the CPU. For a weight on another device it is given a mirror: the loaded
// tensor if neither has been written since loading, and otherwise a copy.
class Mirrors {
 public:
  Tensor of(const Tensor& weight, const Tensor& loaded) {
    Tensor result = bare(weight);
    const std::shared_ptr<Storage>& real = weight.impl_().storage;
    if (has_host_memory(real->device)) return result;
    std::shared_ptr<Storage>& mirror = made_[real.get()];
    if (!mirror) {
      // On a fake device the values do not matter.
      const bool is_as_loaded =
          real->device.is_fake() || (real->stamp() == 0 && storage_of(loaded)->stamp() == 0);
      const std::shared_ptr<Storage> source = is_as_loaded ? loaded.impl_().storage : real->copy({});
      mirror = std::make_shared<Storage>(Bytes{source->elements(), source->size, source});
      mirror->mirrored = real;
    }
    result.impl_().storage = mirror;
    return result;
  }

 private:
  std::map<const Storage*, std::shared_ptr<Storage>> made_;
};

bool have_same_types(const Values& a, const Values& b) {
  return std::ranges::equal(a, b, [](const Value& x, const Value& y) {
    if (!x.is<Tensor>() || !y.is<Tensor>()) return x.kind() == y.kind();
    return x.get<Tensor>().dtype() == y.get<Tensor>().dtype() &&
           x.get<Tensor>().dim() == y.get<Tensor>().dim();
  });
}

}  // namespace

Executable::Executable(const Exported& model, const ExecutableKey& key, const StateLayout& state,
                       const TensorList& weights, const TensorList& substitutes, Options options)
    : key_(key) {
  Graph graph = graph_in_mode(model, key.training);
  bind_weights(graph, model, state, weights, substitutes, options.optimize);

  // Where the back end's matmuls can round their own operands, inference keeps every tensor in float32, as
  // casting between matmuls would cost time and accuracy. Gradients still use the graph with casts.
  std::optional<Graph>& optimized = options.optimized;
  const Capabilities& backend = backend_of(key.device).capabilities;
  std::optional<Graph> in_float32;
  if (key.precision == DType::bfloat16 && !optimized && backend.rounds_inside_matmuls) in_float32 = graph;
  if (key.precision) run_pass(graph, "apply_autocast", [&](Graph& g) { apply_autocast(g, *key.precision); });
  if (in_float32) run_pass(*in_float32, "cast_outputs", [&](Graph& g) { cast_outputs(g, graph.outputs); });
  check(!optimized || (have_same_types(optimized->inputs, graph.inputs) &&
                       optimized->outputs.size() == graph.outputs.size()),
        "the file is damaged: its optimized graph does not match its graph");
  if (options.releases_weights && options.optimize && backend.packs_weights) {
    const Span span(profiler::Kind::compilation, "taper::optimize");
    if (!optimized)
      optimized =
          Compiled(graph, true, key.device, Compiled::Inference{in_float32, std::nullopt}).optimized_graph();
    if (optimized) pack_and_release(*optimized);
  }
  compiled_.emplace(std::move(graph), options.optimize, key.device,
                    Compiled::Inference{std::move(in_float32), std::move(optimized)});
}

// Gives each weight its role, and replaces the graph's inputs for the fixed ones by constants.
void Executable::bind_weights(Graph& graph, const Exported& model, const StateLayout& state,
                              const TensorList& weights, const TensorList& substitutes, bool optimize) {
  const Storages written = find_state(model, graph);
  writes_weights_ = !written.empty();
  std::vector<bool> is_read(graph.symbol_count());
  const auto note = [&](Symbol symbol) { is_read[symbol] = true; };
  for (const Node& node : graph.nodes) for_symbols(node.inputs, note);
  for_symbols(graph.outputs, note);

  Values constants(graph.symbol_count());
  Values inputs;
  Mirrors mirrors;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Tensor& loaded = model.weights[i].tensor;
    const std::shared_ptr<Storage>& storage = weights[i].impl_().storage;
    const Symbol symbol = symbol_of(graph.inputs[i]);
    const bool is_own = state.in_any_mode.contains(storage_of(loaded));  // Each session has its own copy.
    const bool stays_state =
        written.contains(storage_of(loaded)) ||
        (is_own && is_read[symbol] && (!optimize || storage->size > kMaxFoldedStateBytes));
    const Role role = stays_state ? Role::state : role_of(weights, substitutes, i);
    roles_.push_back(role);
    if (role == Role::fixed && is_own) {
      if (!is_read[symbol]) continue;
      const uint64_t stamp = storage->stamp();
      const Storage& values = storage->device.is_fake() ? *storage_of(loaded) : *storage;
      const FoldedState& folded = folded_state_.emplace_back(FoldedState{i, storage, values.copy({}), stamp});
      const Tensor constant = bare(weights[i]);
      constant.impl_().storage = folded.copy;
      constants[symbol] = constant;
      continue;
    }
    if (role == Role::fixed && optimize) stamps_.emplace_back(storage.get(), storage->stamp());
    if (role == Role::fixed && !(optimize && storage->is_lent())) {
      constants[symbol] = mirrors.of(weights[i], loaded);
    } else {
      variable_weights_.push_back(i);
      inputs.push_back(graph.inputs[i]);
    }
  }
  graph.inputs.erase(graph.inputs.begin(), graph.inputs.begin() + std::ssize(weights));
  graph.inputs.insert(graph.inputs.begin(), inputs.begin(), inputs.end());
  for (Node& node : graph.nodes) substitute_all(node.inputs, constants);
  substitute_all(graph.outputs, constants);
}

bool Executable::is_current() const {
  return std::ranges::all_of(stamps_, [](const auto& entry) { return entry.first->stamp() == entry.second; });
}

bool Executable::suits(const TensorList& weights, const TensorList& substitutes) const {
  for (size_t i = 0; i < roles_.size(); ++i) {
    if (roles_[i] != Role::state && roles_[i] != role_of(weights, substitutes, i)) return false;
  }
  return std::ranges::all_of(folded_state_, [&](const FoldedState& folded) {
    const Storage& own = *storage_of(weights[folded.weight]);
    if (&own == folded.source.get() && own.stamp() == folded.stamp && !own.is_lent()) return true;
    return has_host_memory(own.device) && own.size == folded.copy->size &&
           std::memcmp(own.data, folded.copy->data, own.size) == 0;
  });
}

Executable::Role Executable::role_of(const TensorList& weights, const TensorList& substitutes, size_t i) {
  return is_tracked(weights[i]) || has_substitute(substitutes, i) ? Role::variable : Role::fixed;
}

Values Executable::run(const TensorList& weights, const TensorList& substitutes, Values inputs) {
  inputs.insert(inputs.begin(), variable_weights_.size(), Value());
  const std::span given(inputs.data(), variable_weights_.size());
  for (size_t input = 0; input < given.size(); ++input) {
    const size_t i = variable_weights_[input];
    const Tensor& t = has_substitute(substitutes, i) ? substitutes[i] : weights[i];
    // State is passed as a new tensor, so that the autograd history that a write gives it ends with the call.
    given[input] = roles_[i] == Role::state && !is_tracked(t) && !is_transformed(t) ? bare(t) : t;
  }
  Values outputs = compiled_->run(inputs);
  // A result that is a view of a weight is copied. Otherwise a later call could change the result, and a
  // write to the result would change the program.
  for (Value& output : outputs) {
    for_tensors(output, [&](Tensor& t) {
      const auto shares = [&](const Value& weight) {
        return storage_of(weight.get<Tensor>()) == storage_of(t);
      };
      if (std::ranges::any_of(given, shares)) t = t.clone();
    });
  }
  return outputs;
}

}  // namespace taper::detail
