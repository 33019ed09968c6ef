// Runs a whole graph under autocast. A graph exported in float32 gives each value that dtype, so this infers
// the dtypes again, node by node, and adds the casts that the model's own code would have made.
#include <taper/ops.h>

#include <cmath>

#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"
#include "core/dispatch/autocast.h"
#include "graph/node_builder.h"

namespace taper::detail {
namespace {

// Adds a cast of `t` to `added`, and replaces `t` with its result. Only floating-point tensors are cast.
void cast_in_graph(Graph& graph, std::vector<Node>& added, Tensor& t, DType dtype,
                   const SourceInfos& sources = {}) {
  if (t.dtype() == dtype || !is_floating_point(t.dtype()) || !is_floating_point(dtype) || is_wrapped(t))
    return;
  Node cast = make_node(nodes::_to_copy{.self = t, .dtype = dtype});
  t = add_retyped(graph, t, dtype);
  cast.outputs = {t};
  cast.sources = sources;
  added.push_back(std::move(cast));
}

// A model masks with finfo(dtype).min, which the export has fixed at float32's. That would become an infinity
// in the dtype `low`, so this replaces it with that dtype's own extreme.
void narrow_float32_extreme(Value& value, DType low) {
  constexpr double kMaxFloat16 = 65504;
  constexpr double kMaxBFloat16 = 0x1.FEp127;
  const bool is_wrapped_number = value.is<Tensor>() && is_wrapped(value.get<Tensor>());
  if (!is_constant(value) || (!value.is<Scalar>() && !is_wrapped_number)) return;
  const Scalar number = is_wrapped_number ? value.get<Tensor>().item() : value.get<Scalar>();
  if (!number.is_floating_point() || std::abs(number.to<double>()) != std::numeric_limits<float>::max())
    return;
  const Scalar extreme =
      std::copysign(low == DType::float16 ? kMaxFloat16 : kMaxBFloat16, number.to<double>());
  value = is_wrapped_number ? Value(wrap(extreme)) : Value(extreme);
}

// Returns meta tensors for the node's results, or none if the operator refuses these dtypes or needs data.
TensorList infer_autocast_results(const Node& node) {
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

bool holds_tensors(const Value& value) { return value.is<Tensor>() || value.is<TensorList>(); }

class Autocaster {
 public:
  Autocaster(Graph& graph, DType low) : graph_(graph), low_(low), retyped_(graph.symbol_count()) {}

  void run() {
    for (Node& node : graph_.nodes) {
      const Node declared = node;
      substitute_all(node.inputs, retyped_);
      if (node.op) adapt_arguments(node);
      if (std::ranges::any_of(node.outputs, holds_tensors))
        retype_results(node, infer_results(node, declared));
      nodes_.push_back(std::move(node));
    }
    substitute_all(graph_.outputs, retyped_);
    graph_.nodes = std::move(nodes_);
  }

 private:
  void adapt_arguments(Node& node) {
    if (!node.inputs.empty() && self_of(node).is<Tensor>() && self_tensor(node).dtype() == low_) {
      for (Value& input : node.inputs) narrow_float32_extreme(input, low_);
    }
    // PyTorch's autocast lists conv2d and its kin, but not the `convolution` that they decompose into.
    if (auto convolution = match<nodes::convolution>(node); convolution && !node.is_exact) {
      for (Tensor* t : {&convolution->input, &convolution->weight, &convolution->bias}) {
        if (t->defined() && t->dtype() != DType::float64)
          cast_in_graph(graph_, nodes_, *t, node.autocast.value_or(low_), node.sources);
      }
      set_call(node, *convolution);
    }
    if (auto assertion = match<nodes::_assert_tensor_metadata>(node)) {
      assertion->dtype = std::nullopt;
      set_call(node, *assertion);
    }
  }

  // `declared` is the node as it was before this pass.
  TensorList infer_results(Node& node, const Node& declared) {
    if (node.op && !node.autocast && !node.is_exact && may_autocast(*node.op)) node.autocast = low_;
    TensorList results = infer_autocast_results(node);
    if (!results.empty()) return results;
    cast_arguments_back(node, declared);
    node.autocast = declared.autocast;
    return infer_autocast_results(node);
  }

  // The operator refuses its arguments' new dtypes, which the model's own code would have matched. If it
  // writes in place, its target decides the dtype. Otherwise each argument gets back the dtype that it was
  // exported with.
  void cast_arguments_back(Node& node, const Node& declared) {
    const bool has_target = node.op && node.op->parameters[0].written && self_of(node).is<Tensor>();
    for (size_t i = has_target ? 1 : 0; i < node.inputs.size(); ++i) {
      std::vector<DType> exported;
      for_tensors(declared.inputs[i], [&](const Tensor& t) { exported.push_back(t.dtype()); });
      size_t next = 0;
      for_tensors(node.inputs[i], [&](Tensor& t) {
        const DType dtype = has_target ? self_tensor(node).dtype() : exported[next++];
        cast_in_graph(graph_, nodes_, t, dtype, node.sources);
      });
    }
  }

  // Replaces each result whose dtype has changed with a new value. `inferred` has lists spread out.
  void retype_results(Node& node, const TensorList& inferred) {
    size_t next = 0;
    const auto retype = [&](Tensor& t) {
      const Tensor found = next < inferred.size() ? inferred[next] : Tensor();
      ++next;
      const Symbol symbol = symbol_of(t);
      if (!found.defined() || found.dtype() == t.dtype() || symbol == kNoSymbol) return;
      t = add_retyped(graph_, t, found.dtype());
      retyped_[symbol] = t;
      graph_.pinned[symbol_of(t)] = graph_.pinned[symbol];
    };
    for (Value& output : node.outputs) {
      if (holds_tensors(output))
        for_tensors(output, retype);
      else
        ++next;
    }
  }

  Graph& graph_;
  DType low_;
  Values retyped_;  // By symbol: the value that replaces it, or None.
  std::vector<Node> nodes_;
};

}  // namespace

void apply_autocast(Graph& graph, DType low) {
  const DispatchGuard guard(dispatch_state().for_internal_work());
  Autocaster(graph, low).run();
}

void cast_outputs(Graph& graph, const Values& like) {
  for (size_t i = 0; i < like.size(); ++i) {
    if (like[i].is<Tensor>())
      cast_in_graph(graph, graph.nodes, graph.outputs[i].get<Tensor>(), like[i].get<Tensor>().dtype());
  }
}

}  // namespace taper::detail
