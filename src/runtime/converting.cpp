// An export writes `x.to(weight.dtype)` and `x.to(torch.float32)` alike. So every dtype in the graph that the
// weights or inputs had becomes the new one, unless that is a 16-bit float. Code that computes a norm or a
// softmax in float32 on purpose then still does, and what reaches a matmul is cast to the new dtype.
#include "runtime/converting.h"

#include <taper/ops.h>

#include "autograd/tape.h"
#include "base/scoped.h"
#include "graph/node_builder.h"
#include "graph/pass.h"
#include "runtime/editing.h"
#include "runtime/modules/call_graph.h"
#include "runtime/modules/retrace.h"

namespace taper::detail {
namespace {

bool is_float_tensor(const Value& value) {
  return value.is<Tensor>() && is_floating_point(value.get<Tensor>().dtype());
}

class GraphConverter {
 public:
  GraphConverter(std::set<DType> old_dtypes, DType dtype)
      : old_dtypes_(std::move(old_dtypes)), dtype_(dtype) {}

  void convert(Graph& graph) const {
    Retracer retracer;
    retracer.update_block = [&](Retracer& inner, Graph& block) { convert(inner, block); };
    for (const Value& input : graph.inputs) {
      if (!is_float_tensor(input)) continue;
      const auto& t = input.get<Tensor>();
      retracer.replace(
          t, with_example(t, allocate({t.shape(), dtype_, t.strides()}, true), t.impl_().dynamic_dims));
    }
    convert(retracer, graph);
  }

 private:
  void convert(Retracer& retracer, Graph& graph) const {
    graph.inputs = retracer.present(graph.inputs);
    for (Node& node : std::exchange(graph.nodes, {})) {
      if (calls<nodes::_assert_tensor_metadata>(node)) continue;
      bool is_edited = false;
      for (Value& input : node.inputs) {
        if (!input.is<DType>() || !follows_weights(input.get<DType>())) continue;
        input = dtype_;
        is_edited = true;
      }
      if (node.op && !node.autocast && node.op->has(Tag::autocast_low))
        is_edited |= cast_arguments(retracer, node, graph);
      try {
        retracer.update(node, is_edited);
      } catch (const Error& error) {
        rethrow_if_interrupted(error);
        if (!node.op || !cast_arguments(retracer, node, graph)) throw;
        retracer.update(node, true);
      }
      graph.nodes.push_back(std::move(node));
    }
    for (Value& output : graph.outputs) {
      const bool had_old_dtype =
          is_float_tensor(output) && old_dtypes_.contains(output.get<Tensor>().dtype());
      output = retracer.present(output);
      if (had_old_dtype && !is_constant(output)) output = cast(output.get<Tensor>(), Node(), graph);
    }
  }

  bool follows_weights(DType argument) const {
    return argument != dtype_ && old_dtypes_.contains(argument) && (!is_half(dtype_) || is_half(argument));
  }

  Tensor cast(const Tensor& t, const Node& user, Graph& graph) const {
    if (t.dtype() == dtype_) return t;
    Node node = make_node(nodes::to_dtype{.self = t, .dtype = dtype_});
    call_meta(*node.op, examples_of(node.inputs), node.outputs);
    Tensor result = graph.add_tensor(node.result(), t.impl_().dynamic_dims);
    node.outputs = {result};
    node.module = user.module;
    node.call = user.call;
    node.sources = user.sources;
    graph.nodes.push_back(std::move(node));
    return result;
  }

  // Returns whether any argument needed a cast.
  bool cast_arguments(const Retracer& retracer, Node& node, Graph& graph) const {
    bool has_cast = false;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.op->parameters[i].written) continue;
      for_tensors(node.inputs[i], [&](Tensor& t) {
        if (symbol_of(t) == kNoSymbol || is_wrapped(t)) return;
        const Tensor present = retracer.present(t).get<Tensor>();
        if (!is_floating_point(present.dtype()) || present.dtype() == dtype_) return;
        t = cast(present, node, graph);
        has_cast = true;
      });
    }
    return has_cast;
  }

  std::set<DType> old_dtypes_;
  DType dtype_;
};

void follow_inputs(Signature& signature, const Graph& graph, size_t weight_count) {
  size_t next = weight_count;
  for (Signature::Input& input : signature.inputs) {
    if (!input.is_constant) input.example = graph.inputs[next++];
  }
}

// Whole storages are converted, so that weights which shared memory still do.
TensorList converted_weights(const TensorList& weights, DType dtype) {
  std::map<const Storage*, Tensor> storages;
  TensorList converted;
  for (const Tensor& weight : weights) {
    Tensor& result = converted.emplace_back(bare(weight));
    if (!is_floating_point(weight.dtype()) || weight.dtype() == dtype) continue;
    Tensor& whole = storages[storage_of(weight)];
    if (!whole.defined()) {
      const int64_t count = storage_of(weight)->size / itemsize(weight.dtype());
      whole = make_tensor(weight.impl_().storage, {{count}, weight.dtype(), {1}}, 0).to(dtype);
    }
    result = make_tensor(whole.impl_().storage, {weight.shape(), dtype, weight.strides()},
                         weight.storage_offset());
  }
  return converted;
}

}  // namespace

void convert_session(ProgramSession& session, DType dtype) {
  if (!is_floating_point(dtype))
    fail_type("a program can be converted only to a floating-point dtype, not {}", dtype);
  std::set<DType> old_dtypes;
  for (size_t i = 0; i < session.model().graph.inputs.size(); ++i) {
    const Value& input = session.model().graph.inputs[i];
    const bool is_constant =
        i < session.model().weights.size() && session.model().weights[i].kind == Weight::Kind::constant;
    if (is_float_tensor(input) && !is_constant) old_dtypes.insert(input.get<Tensor>().dtype());
  }
  if (old_dtypes.empty() || old_dtypes == std::set{dtype}) return;

  const EagerScope eagerly;
  const DispatchGuard guard(dispatch_state().for_internal_work());
  with_error_context(session.path(), [&] {
    check(!session.has_clones(),
          "a program cannot be converted while it has clones. Convert it first, and then clone it");
    check(std::ranges::none_of(session.model().graph.nodes, is_quantizer),
          "a quantized program cannot be converted to {}. Convert the float program, and then quantize it",
          dtype);
    if (SessionParts* parts = session.parts()) parts->forget_model();
    Exported model = editable_model(session);
    for (Graph* graph : graphs_of(model))
      run_pass(*graph, "convert_dtype", [&](Graph& g) { GraphConverter(old_dtypes, dtype).convert(g); });
    follow_inputs(model.signature, model.graph, model.weights.size());
    if (model.training) follow_inputs(model.training->signature, model.training->graph, model.weights.size());
    const auto takes_floats = [](const Signature::Input& input) { return is_float_tensor(input.example); };
    if (std::ranges::any_of(model.signature.inputs, takes_floats)) model.sample_inputs = {};

    // Nothing is changed before all that may fail is done.
    const TensorList converted = converted_weights(session.weights(), dtype);
    for (size_t i = 0; i < converted.size(); ++i) {
      const Tensor& handle = model.weights[i].tensor;
      const Scoped unanchored(variable_of(handle).anchored, false);
      set_data(handle, converted[i]);
    }
    replace_model(session, std::move(model));
  });
}

}  // namespace taper::detail
