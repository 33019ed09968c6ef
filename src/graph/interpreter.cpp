#include "graph/interpreter.h"

#include <taper/ops.h>

#include "base/cancel.h"
#include "core/dispatch/autocast.h"
#include "op_args.h"

namespace taper::detail {
namespace {

bool is_true(const Value& predicate) {
  return predicate.is<Tensor>() ? is_nonzero(predicate.get<Tensor>()) : predicate.as<bool>();
}

// `state` is the carried values and then the extra ones.
void carry(Values& state, const Values& next, int64_t carried) {
  check(std::ssize(next) >= carried, "a loop's body returns {} values, but carries {}", next.size(), carried);
  std::copy_n(next.begin(), carried, state.begin());
}

void run_scan(const Node& node, const Interpreter& body, Values& state, Values& results) {
  const Values whole(state.begin() + node.carried, state.begin() + node.carried + node.scanned);
  const int64_t length = whole[0].get<Tensor>().size(0);
  check(length > 0, "cannot scan or map over a dimension of size 0");
  std::vector<TensorList> collected(body.graph().outputs.size() - node.carried);
  for (int64_t step = 0; step < length; ++step) {
    for (int64_t i = 0; i < node.scanned; ++i)
      state[node.carried + i] = whole[i].get<Tensor>()[node.reversed ? length - 1 - step : step];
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
    : graph_(std::move(graph)), prepared_(graph_.nodes.size()), orders_(graph_.symbol_count()) {
  const auto note_orders = [&](const Values& values) {
    for (const Value& value : values) {
      for_tensors(value, [&](const Tensor& t) {
        if (graph_.pinned[symbol_of(t)]) orders_[symbol_of(t)] = order_of(t);
      });
    }
  };
  note_orders(graph_.inputs);
  std::vector<bool> used_later(graph_.symbol_count());
  for_symbols(graph_.outputs, [&](Symbol symbol) { used_later[symbol] = true; });
  for (size_t i = graph_.nodes.size(); i-- > 0;) {
    const Node& node = graph_.nodes[i];
    Prepared& prepared = prepared_[i];
    // Where a view could be written through, pinning keeps it a view. Elsewhere a copy is as good.
    prepared.op = node.op == &op_view::op ? &op_reshape::op : node.op;
    note_orders(node.outputs);
    const auto note_use = [&](Symbol symbol) {
      if (!used_later[symbol]) prepared.last_uses.push_back(symbol);
      used_later[symbol] = true;
    };
    for_symbols(node.outputs, note_use);
    for_symbols(node.inputs, note_use);
    for (const Value& input : node.inputs) prepared.constant.push_back(is_constant(input));
    for (const Graph& block : node.blocks) prepared.blocks.emplace_back(block);
  }
}

void Interpreter::store(const Value& declared, Value value, Values& slots) const {
  if (declared.is<TensorList>()) {
    const auto& names = declared.get<TensorList>();
    auto& tensors = value.get<TensorList>();
    check(names.size() == tensors.size(), "there are {} results where the model expects {}", tensors.size(),
          names.size());
    for (size_t i = 0; i < names.size(); ++i) store(names[i], std::move(tensors[i]), slots);
  }
  const Symbol symbol = symbol_of(declared);
  if (symbol == kNoSymbol) return;
  if (const std::optional<Shape>& order = orders_[symbol]; order && value.is<Tensor>()) {
    auto& t = value.get<Tensor>();
    if (t.dim() == order->size() && !is_dense(t, *order))
      t = empty_strided(t.shape(), dense_strides(t.shape(), *order), t.dtype(), std::nullopt, t.device())
              .copy_(t);
  }
  slots[symbol] = std::move(value);
}

void Interpreter::run_control(const Node& node, const Prepared& prepared, Values& inputs, Values& results) {
  if (node.control == Control::cond) {
    results = prepared.blocks[is_true(inputs[0]) ? 0 : 1].run(std::span(inputs).subspan(1));
  } else if (node.control == Control::scan) {
    run_scan(node, prepared.blocks[0], inputs, results);
  } else {
    while (is_true(prepared.blocks[0].run(inputs)[0]))
      carry(inputs, prepared.blocks[1].run(inputs), node.carried);
    results.assign(inputs.begin(), inputs.begin() + node.carried);
  }
}

void Interpreter::run_node(size_t index, Frame& frame) const {
  const Node& node = graph_.nodes[index];
  const Prepared& prepared = prepared_[index];
  Values& arguments = frame.arguments;
  Values& results = frame.results;
  const Scoped here(current_sources, &node.places);
  on_behalf_of(node, [&] {
    for (size_t j = 0; j < node.inputs.size(); ++j) {
      prepared.constant[j] ? arguments.push_back(node.inputs[j])
                           : arguments.push_back(substitute(node.inputs[j], frame.slots));
    }
    // Not an optional one: Clang 19 destroys that when the call throws, though it is empty.
    const Autocast autocast(autocast_type, node.op && node.autocast ? node.autocast : autocast_type);
    node.op ? call(*prepared.op, arguments, results) : run_control(node, prepared, arguments, results);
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
                        FunctionRef<size_t(size_t)> shortcut) const {
  check(inputs.size() == graph_.inputs.size(), "a graph takes {} inputs, not {}", graph_.inputs.size(),
        inputs.size());
  stop_if_cancelled();  // A loop's blocks may have no nodes.
  Values& slots = frame.slots;
  struct StandIn {
    Tensor original, copy;
    uint64_t stamp;
  };
  std::vector<StandIn> stand_ins;  // For inputs that were not in their pinned order.
  for (size_t i = 0; i < inputs.size(); ++i) {
    store(graph_.inputs[i], inputs[i], slots);
    if (!inputs[i].is<Tensor>() || !graph_.inputs[i].is<Tensor>()) continue;
    const auto& used = slots[symbol_of(graph_.inputs[i])].get<Tensor>();
    if (!is_same(used, inputs[i].get<Tensor>()) && !is_meta(used))
      stand_ins.push_back({inputs[i].get<Tensor>(), used, storage_of(used)->stamp()});
  }

  for (size_t i = 0; i < prepared_.size() && (i = shortcut(i)) < prepared_.size(); ++i) run_node(i, frame);

  for (const auto& [original, copy, stamp] : stand_ins) {
    if (storage_of(copy)->stamp() != stamp) original.copy_(copy);
  }
  Values results;
  results.reserve(graph_.outputs.size());
  for (const Value& output : graph_.outputs) results.push_back(substitute(output, slots));
  for (const Values* ends : {&graph_.inputs, &graph_.outputs})
    for_symbols(*ends, [&](Symbol symbol) { slots[symbol] = Value(); });
  return results;
}

}  // namespace taper::detail
