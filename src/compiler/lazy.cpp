#include "compiler/lazy.h"

#include <taper/ops.h>

#include <unordered_map>

#include "autograd/tape.h"
#include "graph/aliases.h"
#include "graph/key.h"
#include "op_args.h"

namespace taper::detail {
namespace {

constexpr size_t kMostGraphs = 64;
// A loop that never needs data is compiled in pieces of this length.
constexpr size_t kMostNodes = 20000;

// A deferred tensor has a symbol and no storage, until a flush fills it in.
class Lazy : public Mode {
 public:
  explicit Lazy(LazyCompiler& compiler) : Mode(ModeOrder::deferring), compiler_(compiler) {}

 private:
  struct Noted {
    bool tracked;   // It will be.
    bool borrowed;  // It may share memory with a tensor that has data.
  };

  struct Trace {
    Graph graph;
    Device device;
    std::vector<Noted> values;  // By symbol.
    Values inputs;
    TensorList deferred;
    std::unordered_map<const TensorImpl*, Tensor> stand_ins;
    std::unordered_map<const Storage*, int> readers;                // How many inputs lie in each.
    std::unordered_map<const Storage*, const TensorImpl*> written;  // And through which.
  };

  static bool is_deferred(const Tensor& t) { return symbol_of(t) != kNoSymbol; }
  // Another library may write its memory before the graph runs.
  static bool is_shared(const Tensor& t) {
    return storage_of(t)->is_lent() || (storage_of(t)->external && !storage_of(t)->is_private);
  }

  Noted noted(const Tensor& t) const {
    return is_deferred(t) ? trace_.values[symbol_of(t)] : Noted{is_tracked(t), true};
  }

  void handle(const Op& op, std::span<const Value> arguments, Values& results) override {
    bool has_deferred = false;
    bool is_stale = trace_.graph.nodes.size() >= kMostNodes;
    bool can_wait = !op.has(Tag::data_dependent | Tag::changes_shape | Tag::reads_strides) &&
                    op.returns != Returns::scalar;
    for (const Value& argument : arguments) {
      can_wait = can_wait && !argument.is<Generator>() &&
                 !(argument.is<Device>() && argument.get<Device>().is_meta());
      for_tensors(argument, [&](const Tensor& t) {
        has_deferred = has_deferred || is_deferred(t);
        check(!is_deferred(t) || std::ranges::binary_search(trace_.deferred, symbol_of(t), {},
                                                            [](const Tensor& x) { return symbol_of(x); }),
              "the tensor has no data: the compiled call that made it failed, or is still running on another "
              "thread");
        can_wait = can_wait && (is_deferred(t) || !is_meta(t));
        const auto writer = trace_.written.find(storage_of(t));
        is_stale = is_stale || (writer != trace_.written.end() && writer->second != &t.impl_());
      });
    }
    const std::optional<Device> device = sole_device(arguments);
    can_wait = can_wait && device;
    if (is_stale || (can_wait && device != trace_.device)) {
      flush();
      has_deferred = false;
    }
    if (can_wait) trace_.device = *device;
    Node node{&op, {arguments.begin(), arguments.end()}};
    // Arithmetic on numbers, and views of what has data, need not wait and change nothing.
    const bool is_free = !has_deferred && !writes(node) && !op.has(Tag::random) &&
                         (may_alias(op) || op.returns == Returns::scalar);
    if (is_free && !is_pending(arguments)) return call(op, arguments, results);
    if (!is_free && can_wait && can_write(node) && defer(std::move(node), arguments, results)) return;
    flush();
    call(op, arguments, results);
  }

  // A graph runs on one device, so a call that spans two does not wait.
  static std::optional<Device> sole_device(std::span<const Value> arguments) {
    const CommonDevice found = CommonDevice::of_arguments(arguments);
    if (found.is_mixed) return std::nullopt;
    return found.device.value_or(dispatch_state().device);
  }

  bool is_pending(std::span<const Value> arguments) const {
    bool found = false;
    for (const Value& argument : arguments)
      for_tensors(argument,
                  [&](const Tensor& t) { found = found || trace_.written.contains(storage_of(t)); });
    return found;
  }

  // A write can wait if it stays inside the graph, or is to plain state that nothing else in the graph shows.
  bool can_write(const Node& node) const {
    bool can = true;
    const bool spreads_history =
        dispatch_state().grad_enabled && !node.op->has(Tag::updates_statistics) && any_tracked(node.inputs);
    for_written(node, [&](const Value& target) {
      can = can && !target.is<TensorList>();
      for_tensors(target, [&](const Tensor& t) {
        if (is_deferred(t)) {
          can = can && !noted(t).borrowed && (dispatch_state().grad_enabled || !noted(t).tracked) &&
                !node.op->has(Tag::no_gradient);
          return;
        }
        const auto readers = trace_.readers.find(storage_of(t));
        const int others = (readers == trace_.readers.end() ? 0 : readers->second) -
                           static_cast<int>(trace_.stand_ins.contains(&t.impl_()));
        can = can && !is_tracked(t) && !spreads_history && !is_shared(t) && others == 0;
        for (const Value& other : node.inputs)
          for_tensors(other, [&](const Tensor& x) {
            can = can && (storage_of(x) != storage_of(t) || is_same(x, t));
          });
      });
    });
    return can && (node.op->parameters[0].written || !node.op->functional);  // An `out` form may resize.
  }

  bool any_tracked(std::span<const Value> values) const {
    bool found = false;
    for (const Value& value : values)
      for_tensors(value, [&](const Tensor& t) { found = found || noted(t).tracked; });
    return found;
  }

  Tensor add_value(const Tensor& example, Noted noted) {
    trace_.values.push_back(noted);
    return trace_.graph.add_tensor(example, 0);
  }

  // The graph's value for an argument.
  Tensor value_of(const Tensor& t) {
    if (is_wrapped(t)) return t;
    Tensor value = is_deferred(t) ? bare(t) : trace_.stand_ins[&t.impl_()];
    if (is_deferred(t)) value.impl_().home = {};
    if (!value.defined()) {
      const DispatchGuard recording(dispatch_state().with_grad(true));
      const Tensor given = is_shared(t) ? t.clone() : t;
      trace_.inputs.emplace_back(given);
      trace_.graph.inputs.emplace_back(value = add_value(given, noted(t)));
      ++trace_.readers[storage_of(given)];
      trace_.stand_ins.erase(&t.impl_());
      trace_.stand_ins[&given.impl_()] = value;
    }
    if (dispatch_state().grad_enabled || !noted(value).tracked) return value;
    return trace_.graph.nodes.emplace_back(Node{&op_detach::op, {value}, {add_value(value, {false, true})}})
        .result();
  }

  bool defer(Node node, std::span<const Value> arguments, Values& results) {
    const Op& op = *node.op;
    Values examples = examples_of(arguments);
    for (size_t i = 0; i < examples.size(); ++i) {
      if (arguments[i].is<Tensor>() && is_wrapped(arguments[i].get<Tensor>())) examples[i] = arguments[i];
      if (examples[i].is<Device>() && op.parameters[i].optional) examples[i] = Value();
    }
    Values made;
    try {
      call_meta(op, examples, made);
    } catch (const Error& error) {  // It needs data, or is wrong.
      rethrow_if_interrupted(error);
      return false;
    }
    const bool returns_first = made.size() == 1 && made[0].is<Tensor>() && examples[0].is<Tensor>() &&
                               is_same(made[0].get<Tensor>(), examples[0].get<Tensor>());
    if (returns_first) results.push_back(arguments[0]);
    if (returns_first && !writes(node)) return true;

    const bool tracked = dispatch_state().grad_enabled && !op.has(Tag::no_gradient) && any_tracked(arguments);
    bool borrowed = false;
    if (may_alias(op))
      for_tensors(arguments[0], [&](const Tensor& t) { borrowed = borrowed || noted(t).borrowed; });
    for_written(node, [&](const Value& target) {
      for_tensors(target, [&](const Tensor& t) {
        if (!is_deferred(t)) trace_.written[storage_of(t)] = &t.impl_();
        // Which values share its memory is not known, so all may have a history from now on.
        if (is_deferred(t) && tracked && !noted(t).tracked && !op.has(Tag::updates_statistics)) {
          for (Noted& value : trace_.values) value.tracked = value.tracked || !value.borrowed;
        }
      });
    });
    for (Value& input : node.inputs) {
      if (input.is<Device>()) input = Device();
      for_tensors(input, [&](Tensor& t) { t = value_of(t); });
    }
    for (Value& result : made) {
      for_tensors(result, [&](Tensor& t) {
        t = add_value(t, {tracked && !is_integral(t.dtype()), borrowed});
        trace_.graph.pinned.back() = !may_alias(op) && is_dense(t);
      });
      node.outputs.push_back(result);
      if (returns_first) continue;
      for_tensors(result, [&](Tensor& t) {
        trace_.deferred.push_back(t = bare(t));
        t.impl_().home = trace_.device;
        if (op.parameters[0].aliased && arguments[0].is<Tensor>() && dispatch_state().grad_enabled &&
            !op.has(Tag::no_gradient))
          link_view(t, arguments[0].get<Tensor>());
      });
      results.push_back(std::move(result));
    }
    trace_.graph.nodes.push_back(std::move(node));
    return true;
  }

  void flush() override {
    Trace trace = std::exchange(trace_, {});
    if (trace.graph.nodes.empty()) return;
    const Span span(profiler::Kind::program, "taper::compiled");
    // The outputs are what the user's code still holds. A view that has gone lets go of its base.
    TensorList alive;
    for (; !trace.deferred.empty(); trace.deferred.pop_back()) {
      if (trace.deferred.back().impl_().references > 1) alive.push_back(trace.deferred.back());
    }
    std::ranges::reverse(alive);
    Graph& graph = trace.graph;
    for (const Tensor& t : alive) graph.outputs.emplace_back(bare(t)).get<Tensor>().impl_().home = {};
    const DispatchGuard recording(dispatch_state().with_grad(true));
    const Values outputs =
        compiler_
            .find(to_string(trace.device) + key_of(graph), trace.device, [&] { return std::move(graph); })
            ->run(trace.inputs);
    for (size_t i = 0; i < alive.size(); ++i) {
      const Tensor& t = alive[i];
      const auto& result = outputs[i].get<Tensor>();
      become(t, result);
      if (t.impl_().base && t.impl_().base->storage != t.impl_().storage) unlink_view(t);
      if (is_tracked(result)) set_history(t, edge_of(result));
    }
  }

  static std::string key_of(const Graph& graph) {
    Key key;
    for (const Value& input : graph.inputs) {
      const auto& t = input.get<Tensor>();
      key.add(Values{t, t.shape(), t.strides(), t.dtype()});
    }
    for (const Node& node : graph.nodes) key.add(node);
    key.add(graph.outputs);
    return std::move(key.bytes);
  }

  LazyCompiler& compiler_;
  Trace trace_;
};

}  // namespace

LazyCompiler::LazyCompiler(double budget) : budget_(budget) {
  check(budget >= 0 && budget <= 1, "the memory budget must be from 0 to 1, not {}", budget);
}

void LazyCompiler::run(FunctionRef<void()> body) {
  const Eagerly eagerly;
  const Scoped budget(memory_budget, budget_);
  if (dispatch_state().mode) return body();  // It must see each call.
  const Lazy lazy(*this);
  try {
    body();
  } catch (...) {
    const Eagerly caught_up;
    throw;
  }
  const Eagerly caught_up;
}

std::shared_ptr<Compiled> LazyCompiler::find(const std::string& key, Device device,
                                             FunctionRef<Graph()> make) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(graphs_, key, &decltype(graphs_)::value_type::first);
  if (found != graphs_.end()) {
    graphs_.splice(graphs_.begin(), graphs_, found);
  } else {
    graphs_.emplace_front(key, std::make_shared<Compiled>(make(), true, device));
    ++compilations_;
  }
  if (graphs_.size() > kMostGraphs) graphs_.pop_back();
  return graphs_.front().second;
}

}  // namespace taper::detail
