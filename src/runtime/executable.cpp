#include "runtime/executable.h"

#include "compiler/passes/passes.h"
#include "runtime/modes.h"

namespace taper::detail {
namespace {

// Above this, comparing a session's state with the folded copy would cost more than folding gains.
constexpr int64_t kLargestFoldedState = int64_t{1} << 20;

bool is_given(const TensorList& substitutes, size_t i) {
  return !substitutes.empty() && substitutes[i].defined();
}

// What the optimizer reads in place of a weight on a GPU: the file's copy, if neither has been written.
class Mirrors {
 public:
  Tensor of(const Tensor& weight, const Tensor& loaded) {
    Tensor result = bare(weight);
    const std::shared_ptr<Storage>& real = weight.impl_().storage;
    if (has_host_memory(real->device)) return result;
    std::shared_ptr<Storage>& mirror = made_[real.get()];
    if (!mirror) {
      const std::shared_ptr<Storage> source =
          real->stamp() == 0 && storage_of(loaded)->stamp() == 0 ? loaded.impl_().storage : real->copy({});
      mirror = std::make_shared<Storage>(Bytes{source->data, source->size, source});
      mirror->mirrored = real;
    }
    result.impl_().storage = mirror;
    return result;
  }

 private:
  std::map<const Storage*, std::shared_ptr<Storage>> made_;
};

bool are_alike(const Values& a, const Values& b) {
  return std::ranges::equal(a, b, [](const Value& x, const Value& y) {
    if (!x.is<Tensor>() || !y.is<Tensor>()) return x.kind() == y.kind();
    return x.get<Tensor>().dtype() == y.get<Tensor>().dtype() &&
           x.get<Tensor>().dim() == y.get<Tensor>().dim();
  });
}

}  // namespace

Executable::Executable(const Exported& model, const Variant& variant, const State& state,
                       const TensorList& weights, const TensorList& substitutes, Options options)
    : variant_(variant) {
  Graph graph = graph_in_mode(model, variant.training);
  bind_weights(graph, model, state, weights, substitutes, options.optimize);

  // Without gradients, only the products round to bfloat16. Casting between them would cost time and
  // accuracy. A GPU's products are fast only on tensors that hold 16 bits.
  std::optional<Graph>& ready = options.ready;
  const Capabilities& backend = backend_of(variant.device).capabilities;
  std::optional<Graph> in_float32 =
      variant.precision == DType::bfloat16 && !ready && backend.rounds_inside_matmuls ? std::optional(graph)
                                                                                      : std::nullopt;
  if (variant.precision) apply_autocast(graph, *variant.precision);
  if (in_float32) cast_outputs(*in_float32, graph.outputs);
  check(!ready || (are_alike(ready->inputs, graph.inputs) && ready->outputs.size() == graph.outputs.size()),
        "the file is damaged: its optimized graph does not match its graph");
  if (options.store && options.optimize && backend.packs_weights) {
    const Span span(profiler::Kind::compilation, "taper::optimize");
    if (!ready)
      ready = Compiled(graph, true, variant.device, Compiled::Inference{in_float32, std::nullopt})
                  .optimized_graph();
    if (ready) options.store->pack_and_release(*ready);
  }
  compiled_.emplace(std::move(graph), options.optimize, variant.device,
                    Compiled::Inference{std::move(in_float32), std::move(ready)});
}

void Executable::bind_weights(Graph& graph, const Exported& model, const State& state,
                              const TensorList& weights, const TensorList& substitutes, bool optimized) {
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
    const bool is_own = state.all.contains(storage_of(loaded));
    const bool stays_state =
        written.contains(storage_of(loaded)) ||
        (is_own && is_read[symbol] && (!optimized || storage->size > kLargestFoldedState));
    const Role role = stays_state ? Role::state : role_of(weights, substitutes, i);
    roles_.push_back(role);
    if (role == Role::fixed && is_own) {
      if (!is_read[symbol]) continue;
      const uint64_t stamp = storage->stamp();
      const FoldedState& folded =
          folded_state_.emplace_back(FoldedState{i, storage, storage->copy({}), stamp});
      const Tensor constant = bare(weights[i]);
      constant.impl_().storage = folded.copy;
      constants[symbol] = constant;
      continue;
    }
    if (role == Role::fixed && optimized) stamps_.emplace_back(storage.get(), storage->stamp());
    if (role == Role::fixed && !(optimized && storage->is_lent())) {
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
  return is_tracked(weights[i]) || is_given(substitutes, i) ? Role::variable : Role::fixed;
}

Values Executable::run(const TensorList& weights, const TensorList& substitutes, Values inputs) {
  inputs.insert(inputs.begin(), variable_weights_.size(), Value());
  const std::span given(inputs.data(), variable_weights_.size());
  for (size_t next = 0; const size_t i : variable_weights_) {
    const Tensor& t = is_given(substitutes, i) ? substitutes[i] : weights[i];
    // A history that a write gives to state ends with the call.
    given[next++] = roles_[i] == Role::state && !is_tracked(t) ? bare(t) : t;
  }
  Values outputs = compiled_->run(inputs);
  // A result must stay as it is after later calls, and a write to it must not change the program.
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
