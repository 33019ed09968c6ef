// How each primitive gets its tangent. No operator has a formula of its own for forward mode: the tangent
// comes from the operator itself if that is linear, and otherwise from its gradient rule.
#include <bit>
#include <unordered_map>

#include "transforms/forward.h"
#include "transforms/reverse.h"

namespace taper::detail {
namespace {

enum class TangentRule : uint8_t {
  // The operator is linear in all its floating-point tensors together, so it is applied to their tangents.
  linear,
  // It is linear in each of its first two arguments, and may add a `bias`.
  bilinear,
  // It is linear in its first argument. If another argument has a tangent, the ref is used.
  linear_in_first,
  // Its Jacobian for each argument is symmetric, as a pointwise operator's is. The gradient rule then
  // multiplies a tangent by it.
  symmetric,
  // The ref has the same derivative, and is cheaper than `transposed`.
  ref,
  // The gradient rule is a linear function of the incoming gradient, and reverse mode transposes that.
  transposed,
};

TangentRule tangent_rule_of(const Op& op) {
  static const auto table = [] {
    std::unordered_map<const Op*, TangentRule> rules;
    const auto add = [&](TangentRule rule, std::string_view names) {
      for_ops(names, [&](const Op& each) { rules[&each] = rule; });
    };
    add(TangentRule::linear,
        "aten::clone aten::_to_copy aten::contiguous aten::copy aten::fill.Scalar aten::cat aten::flip "
        "aten::constant_pad_nd aten::tril aten::triu aten::diag_embed aten::sum.dim_IntList "
        "aten::sum_to_size "
        "aten::cumsum aten::_fft_c2c aten::slice_scatter aten::select_scatter aten::diagonal_scatter "
        "aten::gather aten::index_select aten::index.Tensor aten::embedding aten::index_put "
        "aten::scatter.src "
        "aten::scatter.value aten::scatter_add aten::index_add aten::index_copy aten::index_fill.int_Scalar "
        "taper::avg_pool taper::avg_pool_backward taper::adaptive_avg_pool taper::adaptive_avg_pool_backward "
        "taper::resize taper::resize_backward taper::patches taper::fold taper::turn_kernel");
    add(TangentRule::bilinear,
        "aten::linear taper::batched_matmul aten::convolution taper::correlate taper::sparse_mm");
    add(TangentRule::linear_in_first,
        "aten::threshold_backward aten::sigmoid_backward aten::tanh_backward aten::silu_backward "
        "aten::gelu_backward taper::max_pool_backward");
    add(TangentRule::symmetric, kPointwiseWithGradients);
    add(TangentRule::symmetric, "aten::_softmax aten::_safe_softmax");
    add(TangentRule::ref,
        "aten::mse_loss taper::softmax_loss taper::attention aten::native_layer_norm aten::rms_norm "
        "taper::channel_moments taper::scale_channels");
    return rules;
  }();
  if (const auto found = table.find(&op); found != table.end()) return found->second;
  if (!op.has_gradient() && op.rules->has_ref) return TangentRule::ref;
  return op.rules->map && op.has_gradient() ? TangentRule::symmetric : TangentRule::transposed;
}

Tensor call_for_tensor(const Op& op, const Values& arguments) {
  Values results;
  call(op, arguments, results);
  return results[0].get<Tensor>();
}

Tensor add_terms(const Tensor& total, const Tensor& term) {
  if (!total.defined() || !term.defined()) return total.defined() ? total : term;
  return total + term;
}

Tensor linear_tangent(const Op& op, std::span<const Value> arguments, const Values& tangents) {
  const auto or_zeros = [](const Tensor& t, const Tensor& tangent) {
    if (!is_differentiable(t)) return t;
    if (tangent.defined()) return tangent;
    return is_wrapped(t) ? wrap(0.0) : zeros_for(t);
  };
  Values replaced(arguments.begin(), arguments.end());
  for (size_t i = 0; i < replaced.size(); ++i) {
    Value& argument = replaced[i];
    const std::string_view name = op.parameters[i].name;
    if (argument.is<Tensor>()) {
      const Tensor& t = argument.get<Tensor>();
      // An integer tensor is either an index, which stays, or a value that is converted.
      const bool is_value = !is_differentiable(t) && (name == "src" || name == "values");
      argument = is_value ? zeros_for(t) : or_zeros(t, tangents[i].as<Tensor>());
    } else if (argument.is<TensorList>() && !tangents[i].is_none()) {
      auto tangent = tangents[i].get<TensorList>().begin();
      for (Tensor& t : argument.get<TensorList>()) {
        t = tangent->defined() ? *tangent : zeros_for(t);
        ++tangent;
      }
    } else if (name == "value") {  // The constant that fills a part of the result.
      argument = 0;
    }
  }
  return call_for_tensor(op, replaced);
}

Tensor bilinear_tangent(const Op& op, std::span<const Value> arguments, const Values& tangents,
                        const Tensor& result) {
  const int bias = op.find("bias");
  Tensor total;
  for (const int factor : {0, 1}) {
    if (tangents[factor].is_none()) continue;
    Values replaced(arguments.begin(), arguments.end());
    replaced[factor] = tangents[factor];
    if (bias >= 0) replaced[bias] = Value();
    total = add_terms(total, call_for_tensor(op, replaced));
  }
  if (bias < 0 || tangents[bias].is_none()) return total;
  Tensor shift = tangents[bias].get<Tensor>();
  for (int64_t d = 2; op.find("groups") >= 0 && d < result.dim(); ++d) shift = shift.unsqueeze(-1);
  return add_terms(total, shift);
}

// A complex derivative is the conjugate of what the gradient rule applies. And without a `map`, the rule
// itself sums over the dimensions that an argument was broadcast along.
bool can_use_symmetry(const Op& op, std::span<const Value> arguments) {
  bool can_use = true;
  for (const Value& argument : arguments) {
    if (argument.is<Scalar>() && argument.get<Scalar>().is_complex()) return false;
    for_tensors(argument, [&](const Tensor& t) {
      can_use = can_use && !is_complex(t.dtype()) &&
                (op.rules->map || t.shape() == arguments[0].get<Tensor>().shape());
    });
  }
  return can_use;
}

Tensor symmetric_tangent(const Op& op, std::span<const Value> arguments, const Values& tangents,
                         const Tensor& result) {
  Tensor total;
  op.unbox(arguments.data(), [&](const AnyArgs& args) {
    for (size_t i = 0; i < tangents.size(); ++i) {
      if (tangents[i].is_none()) continue;
      const uint32_t bit = 1U << i;
      Tensor tangent = tangents[i].get<Tensor>();
      if (tangent.dtype() != result.dtype()) tangent = tangent.to(result.dtype());
      if (tangent.shape() != result.shape()) tangent = tangent.expand(sizes_of(result));
      for (const Derivative& derivative : op.rules->vjp) {
        if ((derivative.of & bit) == 0) continue;
        const DispatchGuard on_device(dispatch_state().on_device(home_of(result)));
        const TensorList terms = derivative.function(args, {tangent, result, {tangent}, {result}, bit});
        total = add_terms(total, terms[std::popcount(derivative.of & (bit - 1))]);
      }
    }
  });
  return total;
}

TensorList call_transposed(const Op& op, std::span<const Value> arguments, const Values& tangents,
                           Values& results) {
  // The tensors that have tangents, in order.
  Values given(arguments.begin(), arguments.end());
  std::vector<Tensor*> places;
  TensorList primals;
  TensorList directions;
  for (size_t i = 0; i < given.size(); ++i) {
    if (tangents[i].is_none()) continue;
    const TensorList list = flatten_results(std::span(tangents).subspan(i, 1));
    for (size_t j = 0; j < list.size(); ++j) {
      if (!list[j].defined()) continue;
      places.push_back(given[i].is<Tensor>() ? &given[i].get<Tensor>() : &given[i].get<TensorList>()[j]);
      primals.push_back(*places.back());
      directions.push_back(list[j]);
    }
  }
  Values made;
  const auto run = [&](const TensorList& inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) *places[i] = inputs[i];
    call(op, given, made);
    return flatten_results(made);
  };
  const Pullback gradient(run, primals);
  for (Value& result : made) {
    for_tensors(result, [](Tensor& t) { t = settled(t); });
    results.push_back(std::move(result));
  }
  if (!gradient.has_history()) return {};
  // An outer tape may differentiate the tangent, so the graph stays.
  const auto pull = [&](const TensorList& grads) { return gradient(grads, /*retain_graph=*/true); };
  return transposed(pull, gradient.outputs, directions, op.custom != nullptr);
}

}  // namespace

TensorList transposed(FunctionRef<TensorList(const TensorList&)> gradient, const TensorList& outputs,
                      const TensorList& tangents, bool is_users) {
  TensorList grads;
  for (const Tensor& t : outputs) grads.push_back(is_differentiable(t) ? zeros_for(t) : Tensor());
  const Pullback transpose(gradient, grads);
  check(!is_users || transpose.has_history(),
        "forward mode differentiates the operator's gradient function, so that must be written in operators");
  return transpose(tangents, /*retain_graph=*/false);
}

bool has_tangents_from_ref(const Op& op, const Values& tangents) {
  const TangentRule rule = tangent_rule_of(op);
  if (rule != TangentRule::linear_in_first) return rule == TangentRule::ref;
  return !std::ranges::all_of(std::span(tangents).subspan(1), &Value::is_none);
}

TensorList call_with_tangents(const Op& op, std::span<const Value> arguments, const Values& tangents,
                              Values& results) {
  const TangentRule rule = tangent_rule_of(op);
  const bool has_derivative = op.has_gradient() || op.custom;
  if ((rule == TangentRule::transposed && has_derivative) ||
      (rule == TangentRule::symmetric && !can_use_symmetry(op, arguments)))
    return call_transposed(op, arguments, tangents, results);

  const size_t first = results.size();
  call(op, arguments, results);
  const TensorList outputs = flatten_results(std::span(results).subspan(first));
  if (std::ranges::none_of(outputs, is_differentiable)) return {};
  switch (rule) {
    case TangentRule::linear:
      return {linear_tangent(op, arguments, tangents)};
    case TangentRule::bilinear:
      return {bilinear_tangent(op, arguments, tangents, outputs[0])};
    case TangentRule::symmetric:
      return {symmetric_tangent(op, arguments, tangents, outputs[0])};
    case TangentRule::linear_in_first: {
      Values replaced(arguments.begin(), arguments.end());
      replaced[0] = tangents[0];
      return {call_for_tensor(op, replaced)};
    }
    default:
      fail("it has no derivative, but an argument has a tangent. Detach that argument");
  }
}

}  // namespace taper::detail
