// A whole graph under autocast.
#include <taper/ops.h>

#include <cmath>

#include "compiler/passes/passes.h"
#include "core/dispatch/autocast.h"
#include "core/dispatch/bind.h"
#include "graph/aliases.h"
#include "op_args.h"

namespace taper::detail {
namespace {

Tensor add_retyped(Graph& graph, const Tensor& like, DType dtype) {
  return graph.add_tensor(allocate({like.shape(), dtype, like.strides()}, true), like.impl_().dynamic_dims);
}

void add_cast(Graph& graph, std::vector<Node>& nodes, Tensor& t, DType dtype,
              const SourceInfos& places = {}) {
  if (t.dtype() == dtype || !is_floating_point(t.dtype()) || !is_floating_point(dtype) || is_wrapped(t))
    return;
  const std::array<Argument, 2> arguments{{{"", t}, {"dtype", dtype}}};
  t = add_retyped(graph, t, dtype);
  nodes.push_back({&op__to_copy::op, bind_arguments(op__to_copy::op, arguments), {t}});
  nodes.back().places = places;
}

// A model masks with the lowest number of its tensor's type, which export has fixed at float32's.
void keep_finite(Value& value, DType low) {
  const bool is_wrapped_number = value.is<Tensor>() && is_wrapped(value.get<Tensor>());
  if (!is_constant(value) || (!value.is<Scalar>() && !is_wrapped_number)) return;
  const Scalar number = is_wrapped_number ? value.get<Tensor>().item() : value.get<Scalar>();
  if (!number.is_floating_point() || std::abs(number.to<double>()) != std::numeric_limits<float>::max())
    return;
  const Scalar extreme = std::copysign(low == DType::float16 ? 65504 : 0x1.FEp127, number.to<double>());
  value = is_wrapped_number ? Value(wrap(extreme)) : Value(extreme);
}

// Empty if the operator refuses these types, or needs data.
TensorList infer(const Node& node) {
  try {
    Values results;
    const DispatchGuard guard(dispatch_state().with_shapes_only(true).with_autocast_type(node.autocast));
    if (node.op && !node.op->custom) call(*node.op, examples_of(node.inputs), results);
    return as_tensors(results);
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return {};
  }
}

}  // namespace

void apply_autocast(Graph& graph, DType low) {
  const DispatchGuard guard(dispatch_state().for_internal_work());
  Values retyped(graph.symbol_count());
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    const Node declared = node;
    substitute_all(node.inputs, retyped);
    if (node.op && !node.inputs.empty() && node.inputs[0].is<Tensor>() &&
        node.inputs[0].get<Tensor>().dtype() == low) {
      for (Value& input : node.inputs) keep_finite(input, low);
    }
    // PyTorch's rules name conv2d and its kin, which decomposing has made this.
    for (int i = 0; node.op == &op_convolution::op && !node.is_exact && i < 3; ++i)
      for_tensors(node.inputs[i], [&](Tensor& t) {
        if (t.dtype() != DType::float64) add_cast(graph, nodes, t, node.autocast.value_or(low), node.places);
      });
    if (node.op == &op__assert_tensor_metadata::op) node.input("dtype") = Value();
    const bool has_tensors = std::ranges::any_of(
        node.outputs, [](const Value& v) { return v.is<Tensor>() || v.is<TensorList>(); });
    if (has_tensors && node.op && !node.autocast && !node.is_exact && may_autocast(*node.op))
      node.autocast = low;
    TensorList results = has_tensors ? infer(node) : TensorList();
    // The model's code would have matched the types itself. What is written decides, or else the export.
    if (has_tensors && results.empty()) {
      const bool has_target = node.op && node.op->parameters[0].written && node.inputs[0].is<Tensor>();
      for (size_t i = has_target ? 1 : 0; i < node.inputs.size(); ++i) {
        TensorList before;
        for_tensors(declared.inputs[i], [&](const Tensor& t) { before.push_back(t); });
        auto next = before.begin();
        for_tensors(node.inputs[i], [&](Tensor& t) {
          add_cast(graph, nodes, t, has_target ? node.inputs[0].get<Tensor>().dtype() : next++->dtype(),
                   node.places);
        });
      }
      node.autocast = declared.autocast;
      results = infer(node);
    }
    size_t next = 0;
    const auto retype = [&](Tensor& t) {
      const Tensor found = next < results.size() ? results[next] : Tensor();
      ++next;
      if (!found.defined() || !t.defined() || found.dtype() == t.dtype() || symbol_of(t) == kNoSymbol) return;
      const Symbol symbol = symbol_of(t);
      retyped[symbol] = t = add_retyped(graph, t, found.dtype());
      graph.pinned[symbol_of(t)] = graph.pinned[symbol];
    };
    for (Value& output : node.outputs)
      output.is<Tensor>() || output.is<TensorList>() ? for_tensors(output, retype) : void(++next);
    nodes.push_back(std::move(node));
  }
  substitute_all(graph.outputs, retyped);
  graph.nodes = std::move(nodes);
}

void cast_outputs(Graph& graph, const Values& like) {
  for (size_t i = 0; i < like.size(); ++i) {
    if (like[i].is<Tensor>())
      add_cast(graph, graph.nodes, graph.outputs[i].get<Tensor>(), like[i].get<Tensor>().dtype());
  }
}

}  // namespace taper::detail
