#include "runtime/modules/tracing.h"

#include <taper/ops.h>

#include "base/scoped.h"
#include "graph/aliases.h"
#include "graph/node_builder.h"
#include "runtime/modules/call_graph.h"
#include "runtime/modules/size_formulas.h"

namespace taper::detail {
namespace {

bool& tracing_flag() {
  static constinit thread_local bool is_set = false;
  return is_set;
}

[[noreturn]] void refuse_data() {
  fail("it needs the values of a tensor, its gradient or an autograd.Function, which a graph cannot hold");
}

// Records each operator call. It sees them before autograd does, and gives out tensors without data.
class CallRecorder : public Mode {
 public:
  CallRecorder(std::string path, Device device)
      : Mode(ModeOrder::deferring), path_(std::move(path)), device_(device) {}

  Tensor add_input(const Tensor& example) {
    const Tensor input = traced_.graph.add_tensor(example, 0);
    traced_.graph.inputs.emplace_back(input);
    return shown(input);
  }

  void enter(const std::string& path) {
    traced_.calls.push_back({path, call_});
    call_ = static_cast<int32_t>(traced_.calls.size() - 1);
  }
  void leave() { call_ = traced_.calls[call_].caller; }

  // A call that leaves no node could not be found again in the saved file.
  TracedCall finish(const TensorList& results) {
    for (const Tensor& result : results) {
      Tensor value = value_of(result);
      if (traced_.graph.nodes.empty() || is_constant(value)) value = add_alias(nodes::alias{.self = value});
      traced_.graph.outputs.emplace_back(value);
    }
    return std::move(traced_);
  }

 private:
  void flush() override { refuse_data(); }

  Tensor shown(const Tensor& value) const {
    Tensor result = bare(value);
    result.impl_().home = device_;
    return result;
  }

  // As in an export, what follows a write reads the write's result.
  Tensor value_of(const Tensor& t) const {
    if (symbol_of(t) == kNoSymbol) {
      if (is_meta(t)) refuse_data();
      return t;
    }
    check(symbol_of(t) < traced_.graph.symbol_count(), "it keeps a tensor from one call to the next");
    const auto written = written_.find(symbol_of(t));
    Tensor value = bare(written == written_.end() ? t : written->second);
    value.impl_().home = {};
    return value;
  }

  void add(Node node) {
    node.call = call_;
    node.module = call_ < 0 ? path_ : traced_.calls[call_].path;
    node.sources = source_info_of(node, nullptr);
    traced_.graph.nodes.push_back(std::move(node));
  }

  template <class Call>
  Tensor add_alias(const Call& arguments) {
    Node node = make_node(arguments);
    Tensor result = traced_.graph.add_tensor(arguments.self, 0);
    node.outputs = {result};
    add(std::move(node));
    return result;
  }

  static Values shapes_of(const Op& op, std::span<const Value> arguments) {
    Values examples = examples_of(arguments);
    for (size_t i = 0; i < examples.size(); ++i) {
      if (arguments[i].is<Tensor>() && is_wrapped(arguments[i].get<Tensor>())) examples[i] = arguments[i];
      if (examples[i].is<Device>() && op.parameters[i].optional) examples[i] = Value();
    }
    return examples;
  }

  void handle(const Op& op, std::span<const Value> arguments, Values& results) override {
    if (op.has(Tag::data_dependent)) refuse_data();
    check(!op.has(Tag::changes_shape), "it changes a shape in place with {}", op.name);
    Node node{&op, {arguments.begin(), arguments.end()}};
    // A file holds only PyTorch's operators.
    if (op.name.starts_with("taper::") && op.returns != Returns::scalar && !is_quantizer(node)) {
      check(op.rules->has_ref, "it calls {}, which a file cannot hold", op.name);
      return decompose(op, arguments, results);
    }
    const Values examples = shapes_of(op, arguments);
    if (is_bookkeeping(node)) return call_meta(op, examples, results);
    call_meta(op, examples, node.outputs);

    const bool returns_self = has_one_tensor_result(node) && examples[0].is<Tensor>() &&
                              is_same(node.result(), examples[0].get<Tensor>());
    if (returns_self) results.push_back(arguments[0]);
    // Dropout keeps its node in eval mode, as it does in an export.
    if (returns_self && !writes(node) && op.find("train") < 0) return;
    for (Value& input : node.inputs) {
      if (input.is<Device>()) input = Device();
      for_tensors(input, [&](Tensor& t) {
        t = value_of(t);
        if (!dispatch_state().grad_enabled && !is_wrapped(t) && !is_integral(t.dtype()))
          t = add_alias(nodes::detach{.self = t});
      });
    }
    for (Value& output : node.outputs) {
      for_tensors(output, [&](Tensor& t) {
        t = traced_.graph.add_tensor(t, 0);
        traced_.graph.pinned.back() = !may_alias(op) && is_dense(t);
      });
      if (returns_self) continue;
      for_tensors(results.emplace_back(output), [&](Tensor& t) { t = shown(t); });
    }
    if (returns_self && !writes(node))
      results.back() = shown(node.result());
    else if (returns_self && symbol_of(arguments[0]) != kNoSymbol && dispatch_state().grad_enabled)
      written_[symbol_of(arguments[0])] = node.result();
    add(std::move(node));
  }

  std::string path_;
  Device device_;
  TracedCall traced_;
  int32_t call_ = -1;
  std::map<Symbol, Tensor> written_;
};

}  // namespace

bool is_tracing() { return tracing_flag(); }

TracedCall trace_call(const Front& front, const FrontModule& module, const std::string& path,
                      const TensorList& arguments, Device device) {
  CallRecorder* recorder = nullptr;
  std::vector<std::shared_ptr<void>> watches;
  std::set<const void*> watched{module.object};
  for_front_modules(module, path, [&](const FrontModule& inner, const std::string& inner_path) {
    if (!watched.insert(inner.object).second) return;
    watches.push_back(front.watch(inner, [&recorder, inner_path](bool is_entering) {
      if (!is_tracing()) return;  // Another thread is calling the module.
      if (is_entering)
        recorder->enter(inner_path);
      else
        recorder->leave();
    }));
  });

  std::optional<std::vector<ModuleCall>> calls;  // Those of the first trace.
  const auto trace = [&](const TensorList& examples) {
    const DispatchGuard guard(dispatch_state().for_internal_work().with_grad(true));
    const Scoped tracing(tracing_flag(), true);
    CallRecorder own(path, device);
    recorder = &own;
    TensorList inputs;
    for (const Tensor& example : examples) inputs.push_back(own.add_input(example));
    TracedCall traced = own.finish(front.call(module, inputs));
    if (!calls) calls = std::move(traced.calls);
    return std::move(traced.graph);
  };
  Graph graph = trace_with_dynamic_sizes(arguments, trace);
  return {std::move(graph), std::move(*calls)};
}

}  // namespace taper::detail
