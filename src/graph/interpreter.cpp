#include "graph/interpreter.h"

#include <taper/ops.h>

#include <algorithm>
#include <utility>

#include "base/cancel.h"
#include "core/dispatch/autocast.h"
#include "core/dispatch/transform_hooks.h"
#include "op_args.h"

namespace taper::detail {
namespace {

bool is_true(const Value& predicate) {
  return predicate.is<Tensor>() ? is_nonzero(predicate.get<Tensor>()) : predicate.as<bool>();
}

// Moves a loop on by one iteration. `state` holds the body's inputs, and `next` its outputs. Both start with
// the carried values.
void carry(Values& state, const Values& next, int64_t carried) {
  check(std::ssize(next) >= carried, "a loop's body returns {} values, but carries {}", next.size(), carried);
  std::copy_n(next.begin(), carried, state.begin());
}

// Runs the body on each row of the scanned tensors. The outputs of the body that are not carried are stacked.
void run_scan(const Node& node, const Interpreter& body, Values& state, Values& results) {
  const Values scanned_tensors(state.begin() + node.carried, state.begin() + node.carried + node.scanned);
  const int64_t length = scanned_tensors[0].get<Tensor>().size(0);
  check(length > 0, "cannot scan or map over a dimension of size 0");
  std::vector<TensorList> collected(body.graph().outputs.size() - node.carried);
  for (int64_t step = 0; step < length; ++step) {
    const int64_t row = node.reversed ? length - 1 - step : step;
    for (int64_t i = 0; i < node.scanned; ++i)
      state[node.carried + i] = scanned_tensors[i].get<Tensor>()[row];
    const Values next = body.run(state);
    carry(state, next, node.carried);
    for (size_t i = 0; i < collected.size(); ++i)
      collected[i].push_back(next[node.carried + i].get<Tensor>());
  }
  results.assign(state.begin(), state.begin() + node.carried);
  for (const TensorList& rows : collected)
    results.emplace_back(node.reversed ? stack(rows).flip(0) : stack(rows));
}

}  // namespace

Interpreter::Interpreter(Graph graph)
    : graph_(std::move(graph)), prepared_(graph_.nodes.size()), pinned_orders_(graph_.symbol_count()) {
  const auto record_pinned_orders = [&](const Values& values) {
    for (const Value& value : values) {
      for_tensors(value, [&](const Tensor& t) {
        if (graph_.pinned[symbol_of(t)]) pinned_orders_[symbol_of(t)] = order_of(t);
      });
    }
  };
  record_pinned_orders(graph_.inputs);
  // Going backward, the first use that is met is the last one of a run.
  std::vector<bool> used_later(graph_.symbol_count());
  for_symbols(graph_.outputs, [&](Symbol symbol) { used_later[symbol] = true; });
  for (size_t i = graph_.nodes.size(); i-- > 0;) {
    const Node& node = graph_.nodes[i];
    PreparedNode& prepared = prepared_[i];
    // Kernels may choose other strides than PyTorch's, on which `view` would fail. Where a write could tell a
    // view from a copy, the input is pinned, and so `reshape` gives a view too.
    prepared.op = node.op == &op_view::op ? &op_reshape::op : node.op;
    record_pinned_orders(node.outputs);
    const auto record_use = [&](Symbol symbol) {
      if (!used_later[symbol]) prepared.last_uses.push_back(symbol);
      used_later[symbol] = true;
    };
    for_symbols(node.outputs, record_use);
    for_symbols(node.inputs, record_use);
    for (const Value& input : node.inputs) prepared.is_constant.push_back(is_constant(input));
    for (const Graph& block : node.blocks) prepared.blocks.emplace_back(block);
  }
}

void Interpreter::store(const Value& declared, Value value, Values& slots) const {
  if (declared.is<TensorList>()) {
    const auto& declared_tensors = declared.get<TensorList>();
    auto& tensors = value.get<TensorList>();
    check(declared_tensors.size() == tensors.size(), "there are {} results where the model expects {}",
          tensors.size(), declared_tensors.size());
    for (size_t i = 0; i < declared_tensors.size(); ++i)
      store(declared_tensors[i], std::move(tensors[i]), slots);
  }
  const Symbol symbol = symbol_of(declared);
  if (symbol == kNoSymbol) return;
  if (const std::optional<Shape>& order = pinned_orders_[symbol]; order && value.is<Tensor>()) {
    auto& t = value.get<Tensor>();
    if (t.dim() == order->size() && !is_dense(t, *order)) {
      const Shape strides = dense_strides(t.shape(), *order);
      t = is_wrapper(t) ? transform_hooks()->copy_in_order(t, *order)
                        : empty_strided(t.shape(), strides, t.dtype(), std::nullopt, t.device()).copy_(t);
    }
  }
  slots[symbol] = std::move(value);
}

void Interpreter::run_control_flow(const Node& node, const PreparedNode& prepared, Values& inputs,
                                   Values& results) {
  if (node.control == Control::cond) {
    const Interpreter& branch = prepared.blocks[is_true(inputs[0]) ? 0 : 1];
    results = branch.run(std::span(inputs).subspan(1));
  } else if (node.control == Control::scan) {
    run_scan(node, prepared.blocks[0], inputs, results);
  } else {
    const Interpreter& condition = prepared.blocks[0];
    const Interpreter& body = prepared.blocks[1];
    while (is_true(condition.run(inputs)[0])) carry(inputs, body.run(inputs), node.carried);
    results.assign(inputs.begin(), inputs.begin() + node.carried);
  }
}

void Interpreter::run_node(size_t index, Frame& frame) const {
  const Node& node = graph_.nodes[index];
  const PreparedNode& prepared = prepared_[index];
  Values& arguments = frame.arguments;
  Values& results = frame.results;
  const DispatchGuard here(dispatch_state().with_sources(&node.sources));
  on_behalf_of(node, [&] {
    for (size_t j = 0; j < node.inputs.size(); ++j) {
      if (prepared.is_constant[j])
        arguments.push_back(node.inputs[j]);
      else
        arguments.push_back(substitute(node.inputs[j], frame.slots));
    }
    // The guard is not in a std::optional, because Clang 19 destroys an empty one when the call throws.
    const DispatchGuard autocast(dispatch_state().with_autocast_type(
        node.op && node.autocast ? node.autocast : dispatch_state().autocast_type));
    if (node.op)
      call(*prepared.op, arguments, results);
    else
      run_control_flow(node, prepared, arguments, results);
    check(results.size() >= node.outputs.size(), "there are {} results where the model expects {}",
          results.size(), node.outputs.size());
    for (size_t j = 0; j < node.outputs.size(); ++j)
      store(node.outputs[j], std::move(results[j]), frame.slots);
  });
  arguments.clear();
  results.clear();
  for (const Symbol symbol : prepared.last_uses) frame.slots[symbol] = Value();
}

Values Interpreter::run(std::span<const Value> inputs) const {
  Frame frame(graph_);
  return run(inputs, frame, [](size_t index) { return index; });
}

Values Interpreter::run(std::span<const Value> inputs, Frame& frame,
                        FunctionRef<size_t(size_t)> run_ahead) const {
  check(inputs.size() == graph_.inputs.size(), "a graph takes {} inputs, not {}", graph_.inputs.size(),
        inputs.size());
  stop_if_cancelled();  // Operators check too, but a loop's blocks may have no nodes.
  Values& slots = frame.slots;
  // An input that is not in its pinned order is copied. If the graph writes the copy, it is copied back.
  struct CopiedInput {
    Tensor original;
    Tensor copy;
    uint64_t stamp;
  };
  std::vector<CopiedInput> copied_inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    store(graph_.inputs[i], inputs[i], slots);
    if (!inputs[i].is<Tensor>() || !graph_.inputs[i].is<Tensor>()) continue;
    const auto& used = slots[symbol_of(graph_.inputs[i])].get<Tensor>();
    if (!is_same(used, inputs[i].get<Tensor>()) && !is_meta(used))
      copied_inputs.push_back({inputs[i].get<Tensor>(), used, storage_of(used)->stamp()});
  }

  for (size_t next = 0; next < prepared_.size(); ++next) {
    next = run_ahead(next);
    if (next < prepared_.size()) run_node(next, frame);
  }

  for (const auto& [original, copy, stamp] : copied_inputs) {
    if (storage_of(copy)->stamp() != stamp) original.copy_(copy);
  }
  Values results;
  results.reserve(graph_.outputs.size());
  for (const Value& output : graph_.outputs) results.push_back(substitute(output, slots));
  const auto release = [&](Symbol symbol) { slots[symbol] = Value(); };
  for_symbols(graph_.inputs, release);
  for_symbols(graph_.outputs, release);
  return results;
}

}  // namespace taper::detail
