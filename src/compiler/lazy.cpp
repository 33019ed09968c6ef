#include "compiler/lazy.h"

#include <taper/ops.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <typeinfo>
#include <unordered_map>
#include <utility>
#include <vector>

#include "autograd/tape.h"
#include "graph/aliases.h"
#include "graph/node_builder.h"

namespace taper::detail {
namespace {

// A loop that never needs data is compiled in pieces of this length.
constexpr size_t kMaxRecordedNodes = 20000;

// Recording an operator takes about as long as fusion saves on this many elements.
constexpr int64_t kMinElementsToRecord = 16384;

int64_t min_elements_to_record() {
  const char* all = std::getenv("TAPER_COMPILE_ALL");
  return all && std::string_view(all) == "1" ? 0 : kMinElementsToRecord;
}

// Records operator calls in a graph, and gives the caller deferred tensors for their results. A deferred
// tensor has a symbol and no storage. flush() runs the graph, and fills in each deferred tensor that the
// caller still holds.
class LazyMode final : public Mode {
 public:
  LazyMode(RecordedGraphs& graphs, int64_t min_elements)
      : Mode(ModeOrder::deferring), graphs_(graphs), min_elements_(min_elements) {}

  // Whether an operator with this argument is recorded. On another device than the CPU, all operators are.
  bool needs_recording(const Tensor& t) const {
    const Storage* storage = storage_of(t);
    return t.numel() >= min_elements_ || !recording_.graph.nodes.empty() || !storage ||
           !has_host_memory(storage->device);
  }

 private:
  struct ValueFacts {
    bool will_require_grad;
    bool may_share_real_memory;  // It is an input of the graph, or may be a view of one.
  };

  // All that has been recorded since the last flush.
  struct Recording {
    Graph graph;
    Device device;
    std::vector<ValueFacts> values;  // By symbol.
    Values inputs;                   // The real tensors for the graph's inputs.
    std::vector<size_t> numbers;     // The positions of the inputs that are numbers. See RecordedGraph.
    TensorList deferred;             // The tensors that the caller was given, in the order of their symbols.
    // The graph's input for each real tensor.
    std::unordered_map<const TensorImpl*, Tensor> graph_inputs;
    // How many of the graph's inputs lie in each storage.
    std::unordered_map<const Storage*, int> input_counts;
    // The real storages that the graph will write, each with the tensor through which it does so.
    std::unordered_map<const Storage*, const TensorImpl*> pending_writes;
  };

  static bool is_deferred(const Tensor& t) { return symbol_of(t) != kNoSymbol; }
  // Whether another library, such as NumPy, could write the tensor's memory before the graph runs.
  static bool is_shared_externally(const Tensor& t) {
    return storage_of(t)->is_lent() || (storage_of(t)->external && !storage_of(t)->is_private);
  }

  template <class Predicate>
  static bool any_tensor(std::span<const Value> values, Predicate predicate) {
    bool found = false;
    for (const Value& value : values)
      for_tensors(value, [&](const Tensor& t) { found = found || predicate(t); });
    return found;
  }

  ValueFacts facts(const Tensor& t) const {
    return is_deferred(t) ? recording_.values[symbol_of(t)] : ValueFacts{is_tracked(t), true};
  }

  void handle(const Op& op, std::span<const Value> arguments, Values& results) override {
    const bool is_idle = min_elements_ > 0 && recording_.graph.nodes.empty();
    if (is_idle && !any_tensor(arguments, [&](const Tensor& t) { return needs_recording(t); }))
      return call(op, arguments, results);
    check(!any_tensor(arguments, [&](const Tensor& t) { return is_foreign(t); }),
          "the tensor has no data: the compiled call that made it failed, or is still running on another "
          "thread");
    const std::optional<Device> device = sole_device(arguments);
    const bool can_defer = device && is_recordable(op, arguments);
    const bool must_flush = recording_.graph.nodes.size() >= kMaxRecordedNodes ||
                            any_tensor(arguments, [&](const Tensor& t) { return would_miss_a_write(t); }) ||
                            (can_defer && device != recording_.device);
    if (must_flush) flush();
    if (can_defer) recording_.device = *device;

    Node node{&op, {arguments.begin(), arguments.end()}};
    // Arithmetic on numbers, and views of real tensors, cost nothing and change nothing, so they run at once.
    const bool is_free = (may_alias(op) || op.returns == Returns::scalar) && !op.has(Tag::random) &&
                         !writes(node) && !any_tensor(arguments, is_deferred);
    if (is_free && !has_pending_write(arguments)) return call(op, arguments, results);
    if (!is_free && can_defer && can_defer_writes(node) && defer(std::move(node), arguments, results)) return;
    flush();
    call(op, arguments, results);
  }

  // Whether the tensor was deferred by another recording than this one.
  bool is_foreign(const Tensor& t) const {
    const auto symbol = [](const Tensor& x) { return symbol_of(x); };
    return is_deferred(t) && !std::ranges::binary_search(recording_.deferred, symbol_of(t), {}, symbol);
  }

  // Whether the graph writes the tensor's memory through another tensor. It would take the two for unrelated
  // inputs.
  bool would_miss_a_write(const Tensor& t) const {
    const auto writer = recording_.pending_writes.find(storage_of(t));
    return writer != recording_.pending_writes.end() && writer->second != &t.impl_();
  }

  static bool is_recordable(const Op& op, std::span<const Value> arguments) {
    if (op.has(Tag::data_dependent | Tag::changes_shape | Tag::reads_strides)) return false;
    if (op.returns == Returns::scalar) return false;
    for (const Value& argument : arguments) {
      if (argument.is<Generator>() || (argument.is<Device>() && argument.get<Device>().is_meta()))
        return false;
    }
    return !any_tensor(arguments, [](const Tensor& t) { return is_meta(t) && !is_deferred(t); });
  }

  // A graph runs on one device, so a call that spans two is not deferred.
  static std::optional<Device> sole_device(std::span<const Value> arguments) {
    const CommonDevice found = CommonDevice::of_arguments(arguments);
    if (found.is_mixed) return std::nullopt;
    return found.device.value_or(dispatch_state().device);
  }

  bool has_pending_write(std::span<const Value> arguments) const {
    return any_tensor(arguments,
                      [&](const Tensor& t) { return recording_.pending_writes.contains(storage_of(t)); });
  }

  bool any_requires_grad(std::span<const Value> values) const {
    return any_tensor(values, [&](const Tensor& t) { return facts(t).will_require_grad; });
  }

  bool can_defer_writes(const Node& node) const {
    const bool is_out_variant = node.op->functional && !node.op->parameters[0].written;
    bool can_defer = !is_out_variant;  // An `out` variant may resize its target.
    for_written(node, [&](const Value& target) {
      if (target.is<TensorList>()) can_defer = false;
      if (target.is<Tensor>()) can_defer = can_defer && can_defer_write(node, target.get<Tensor>());
    });
    return can_defer;
  }

  // A write can be deferred if it stays inside the graph, or if it goes to plain state that the graph reaches
  // in no other way.
  bool can_defer_write(const Node& node, const Tensor& target) const {
    const bool grad_is_on = dispatch_state().grad_enabled;
    if (is_deferred(target)) {
      const ValueFacts known = facts(target);
      return !known.may_share_real_memory && (grad_is_on || !known.will_require_grad) &&
             !node.op->has(Tag::no_gradient);
    }
    const bool gains_history =
        grad_is_on && !node.op->has(Tag::updates_statistics) && any_requires_grad(node.inputs);
    if (is_tracked(target) || gains_history || is_shared_externally(target)) return false;
    const auto count = recording_.input_counts.find(storage_of(target));
    const int inputs_in_storage = count == recording_.input_counts.end() ? 0 : count->second;
    if (inputs_in_storage != (recording_.graph_inputs.contains(&target.impl_()) ? 1 : 0)) return false;
    const auto is_other_view = [&](const Tensor& t) {
      return storage_of(t) == storage_of(target) && !is_same(t, target);
    };
    return !any_tensor(node.inputs, is_other_view);
  }

  Tensor add_value(const Tensor& example, ValueFacts known) {
    recording_.values.push_back(known);
    return recording_.graph.add_tensor(example, 0);
  }

  // The graph's value for a deferred tensor. Graphs do not record devices.
  static Tensor as_graph_value(const Tensor& deferred) {
    Tensor value = bare(deferred);
    value.impl_().home = {};
    return value;
  }

  // The graph's input for a real tensor. Memory that another library could change is copied now, on each use.
  Tensor input_for(const Tensor& t) {
    const auto found = recording_.graph_inputs.find(&t.impl_());
    if (found != recording_.graph_inputs.end()) return found->second;
    const DispatchGuard with_grad(dispatch_state().with_grad(true));
    const Tensor given = is_shared_externally(t) ? t.clone() : t;
    Tensor input = add_value(given, facts(t));
    recording_.inputs.emplace_back(given);
    recording_.graph.inputs.emplace_back(input);
    ++recording_.input_counts[storage_of(given)];
    recording_.graph_inputs[&given.impl_()] = input;
    return input;
  }

  // The graph's value for an argument. The whole graph runs with grad on, so under no_grad an argument is
  // detached.
  Tensor value_of(const Tensor& t) {
    if (is_wrapped(t)) return t;
    Tensor value = is_deferred(t) ? as_graph_value(t) : input_for(t);
    if (dispatch_state().grad_enabled || !facts(value).will_require_grad) return value;
    Tensor detached = add_value(value, {.will_require_grad = false, .may_share_real_memory = true});
    Node detach = make_node(nodes::detach{.self = value});
    detach.outputs = {detached};
    recording_.graph.nodes.push_back(std::move(detach));
    return detached;
  }

  // In arithmetic on floats, a number becomes an input of the graph, so that it may change between calls.
  void make_number_an_input(Node& node, const Values& outputs) {
    if (!calls<nodes::add_Tensor, nodes::sub_Tensor, nodes::rsub_Tensor, nodes::mul_Tensor,
               nodes::div_Tensor>(node))
      return;
    const DType dtype = outputs[0].get<Tensor>().dtype();
    if (dtype != DType::float32 && dtype != DType::float64) return;
    const auto number = std::ranges::find_if(
        node.inputs, [](const Value& v) { return v.is<Tensor>() && is_wrapped(v.get<Tensor>()); });
    const auto sets_dtype = [&](const Tensor& t) { return !is_wrapped(t) && t.dtype() == dtype; };
    if (number == node.inputs.end() || !any_tensor(node.inputs, sets_dtype)) return;
    const Tensor input = add_value(allocate({{}, dtype}, true), {});
    recording_.numbers.push_back(recording_.inputs.size());
    recording_.inputs.push_back(std::exchange(*number, input));
    recording_.graph.inputs.emplace_back(input);
  }

  // The arguments as the shape function is to see them.
  static Values shape_arguments(const Op& op, std::span<const Value> arguments) {
    Values examples = examples_of(arguments);
    for (size_t i = 0; i < examples.size(); ++i) {
      if (arguments[i].is<Tensor>() && is_wrapped(arguments[i].get<Tensor>())) examples[i] = arguments[i];
      if (examples[i].is<Device>() && op.parameters[i].optional) examples[i] = Value();
    }
    return examples;
  }

  void record_writes(const Node& node, bool will_require_grad) {
    for_written(node, [&](const Value& target) {
      for_tensors(target, [&](const Tensor& t) {
        if (!is_deferred(t)) {
          recording_.pending_writes[storage_of(t)] = &t.impl_();
        } else if (will_require_grad && !facts(t).will_require_grad &&
                   !node.op->has(Tag::updates_statistics)) {
          // Which values share the target's memory is not known, so from now on any of them may require grad.
          for (ValueFacts& value : recording_.values)
            value.will_require_grad = value.will_require_grad || !value.may_share_real_memory;
        }
      });
    });
  }

  // The tensor that the caller gets for a result of the graph.
  Tensor make_deferred(const Tensor& value, const Op& op, std::span<const Value> arguments) {
    Tensor deferred = bare(value);
    deferred.impl_().home = recording_.device;
    recording_.deferred.push_back(deferred);
    const bool is_view = op.parameters[0].aliased && arguments[0].is<Tensor>();
    if (is_view && dispatch_state().grad_enabled && !op.has(Tag::no_gradient))
      link_view(deferred, arguments[0].get<Tensor>());
    return deferred;
  }

  // Adds the node to the graph. It returns false, and records nothing, if the shape function fails.
  bool defer(Node node, std::span<const Value> arguments, Values& results) {
    const Op& op = *node.op;
    const Values examples = shape_arguments(op, arguments);
    Values outputs;
    try {
      call_meta(op, examples, outputs);
    } catch (const Error& error) {  // The operator needs data, or the call is wrong. Running it will tell.
      rethrow_if_interrupted(error);
      return false;
    }
    // An in-place operator returns its first argument, and so does one with nothing to do, such as
    // contiguous().
    const bool returns_self = outputs.size() == 1 && outputs[0].is<Tensor>() && examples[0].is<Tensor>() &&
                              is_same(outputs[0].get<Tensor>(), examples[0].get<Tensor>());
    if (returns_self) results.push_back(arguments[0]);
    if (returns_self && !writes(node)) return true;

    const bool will_require_grad =
        dispatch_state().grad_enabled && !op.has(Tag::no_gradient) && any_requires_grad(arguments);
    const auto shares_real_memory = [&](const Tensor& t) { return facts(t).may_share_real_memory; };
    const bool may_share_real_memory = may_alias(op) && any_tensor(arguments.first(1), shares_real_memory);
    record_writes(node, will_require_grad);
    for (Value& input : node.inputs) {
      if (input.is<Device>()) input = Device();  // Compiling places the whole graph on its device.
      for_tensors(input, [&](Tensor& t) { t = value_of(t); });
    }
    make_number_an_input(node, outputs);
    for (Value& output : outputs) {
      for_tensors(output, [&](Tensor& t) {
        t = add_value(t, {will_require_grad && !is_integral(t.dtype()), may_share_real_memory});
        recording_.graph.pinned[symbol_of(t)] = !may_alias(op) && is_dense(t);
      });
      node.outputs.push_back(output);
      if (returns_self) continue;
      for_tensors(output, [&](Tensor& t) { t = make_deferred(t, op, arguments); });
      results.push_back(std::move(output));
    }
    recording_.graph.nodes.push_back(std::move(node));
    return true;
  }

  void flush() override {
    Recording recording = std::exchange(recording_, {});
    if (recording.graph.nodes.empty()) return;
    const Span span(profiler::Kind::program, "taper::compiled");
    // The graph's outputs are the tensors that the user's code still holds. The newest is examined first,
    // because dropping a dead view releases its reference to its base.
    TensorList alive;
    while (!recording.deferred.empty()) {
      if (recording.deferred.back().impl_().references > 1) alive.push_back(recording.deferred.back());
      recording.deferred.pop_back();
    }
    std::ranges::reverse(alive);
    Graph& graph = recording.graph;
    for (const Tensor& t : alive) graph.outputs.emplace_back(as_graph_value(t));
    const DispatchGuard with_grad(dispatch_state().with_grad(true));
    const Values outputs = graphs_.run(RecordedGraph{
      std::move(graph), recording.device, std::move(recording.inputs), std::move(recording.numbers)});
    for (size_t i = 0; i < alive.size(); ++i) {
      const Tensor& t = alive[i];
      const auto& result = outputs[i].get<Tensor>();
      become(t, result);
      // The optimizer may have made a copy where the recording had a view.
      if (t.impl_().base && t.impl_().base->storage != t.impl_().storage) unlink_view(t);
      if (is_tracked(result)) set_history(t, edge_of(result));
    }
  }

  RecordedGraphs& graphs_;
  int64_t min_elements_;
  Recording recording_;
};

}  // namespace

bool would_skip_recording(const Tensor& a, const Tensor& b) {
  const Mode* mode = dispatch_state().mode;
  if (!mode || typeid(*mode) != typeid(LazyMode)) return false;
  const auto& lazy = static_cast<const LazyMode&>(*mode);
  return !lazy.needs_recording(a) && !lazy.needs_recording(b);
}

LazyCompiler::LazyCompiler(double budget)
    : budget_(budget), min_elements_(budget < 1 ? 0 : min_elements_to_record()), graphs_(budget < 1) {
  check(budget >= 0 && budget <= 1, "the memory budget must be from 0 to 1, not {}", budget);
}

void LazyCompiler::run(FunctionRef<void()> body) {
  const EagerScope eagerly;
  const DispatchGuard guard(dispatch_state().with_memory_budget(budget_));
  if (dispatch_state().mode) return body();  // A mode must see each operator call.
  // Each derivative of a compiled graph's gradient runs the graph again, which costs more than fusion saves.
  if (min_elements_ > 0 && dispatch_state().grad_enabled && graphs_.has_higher_derivatives()) return body();
  const LazyMode lazy(graphs_, min_elements_);
  try {
    body();
  } catch (...) {
    const EagerScope flush;  // What ran before the exception takes effect, as it would have in eager mode.
    throw;
  }
  const EagerScope flush;
}

}  // namespace taper::detail
