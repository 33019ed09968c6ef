// x / sqrt(mean(x^2) + eps) along one dimension is an RMS norm, and a layer norm if x has had its mean taken
// off. A weight and then a bias that follow go into the norm.
#include <taper/ops.h>

#include "compiler/patterns/patterns.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// Looks through what changes nothing: a reshape to the same shape, a factor of 1.
Tensor plain(const Matcher& m, const Tensor& t) {
  if (const Tensor source = m.idly_reshaped_from(t); source.defined()) return plain(m, source);
  const std::optional<Scaling> scaling = m.scaling_of(t);
  return scaling && scaling->number == 1 ? plain(m, scaling->source) : t;
}

std::optional<Reduction> mean_of(const Matcher& m, const Tensor& t) {
  const std::optional<Scaling> scaling = m.scaling_of(plain(m, t));
  const Node* node = scaling ? m.producer(scaling->source) : nullptr;
  const std::optional<Reduction> sum = node ? as_reduction(*node) : std::nullopt;
  const bool is_mean =
      sum && sum->step == PointwiseOp::row_sum && sum->keepdim && m.sizes().is_fixed(sum->input, sum->dim) &&
      std::abs(scaling->factor() * static_cast<double>(sum->input.size(sum->dim)) - 1) < 1e-7;
  return is_mean ? sum : std::nullopt;
}

// What `t` was before its mean along `dim` was taken off. Undefined if it was not.
Tensor uncentered(const Matcher& m, const Tensor& t, int64_t dim) {
  const std::optional<Pointwise> step = m.step_of(t, PointwiseOp::add);
  const std::optional<Reduction> mean = step && step->p == -1 ? mean_of(m, step->operands[1]) : std::nullopt;
  return mean && mean->dim == dim && is_same_value(mean->input, step->operands[0]) ? mean->input : Tensor();
}

// What `t` is the root of, or with `inverse` one over the root of.
Tensor radicand(const Matcher& m, const Tensor& t, bool inverse) {
  const std::optional<Pointwise> step = m.step_of(plain(m, t));
  if (!step) return {};
  if (step->step == (inverse ? PointwiseOp::rsqrt : PointwiseOp::sqrt)) return step->operands[0];
  const bool inverts = step->step == PointwiseOp::reciprocal ||
                       (step->step == PointwiseOp::div && as_number(step->operands[0]) == 1);
  return inverse && inverts ? radicand(m, step->operands.back(), false) : Tensor();
}

Tensor normalized(const Tensor& x, bool centered, const Tensor& weight, const Tensor& bias, double eps) {
  return centered ? native_layer_norm(x, {x.size(-1)}, weight, bias, eps)[0]
                  : rms_norm(x, {x.size(-1)}, weight, eps);
}

Replacement match_quotient(const Matcher& m, const Tensor& x, const Tensor& under_root) {
  const std::optional<Pointwise> sum = m.step_of(under_root, PointwiseOp::add);
  if (!sum || sum->p != 1) return {};
  const int side = as_number(sum->operands[0]) ? 0 : 1;
  const std::optional<double> eps = as_number(sum->operands[side]);
  const std::optional<Reduction> mean = mean_of(m, sum->operands[1 - side]);
  const std::optional<Pointwise> square = eps && mean ? m.step_of(mean->input) : std::nullopt;
  if (!square ||
      (square->step != PointwiseOp::square &&
       (square->step != PointwiseOp::mul || !is_same_value(square->operands[0], square->operands[1]))))
    return {};
  const int64_t dim = mean->dim;
  const Tensor& squared = square->operands[0];
  const Tensor source = uncentered(m, squared, dim);
  const Tensor own_source = uncentered(m, x, dim);
  const bool centered = source.defined() && own_source.defined() && is_same_value(source, own_source);
  if (!centered && !is_same_value(x, squared)) return {};
  return [=] {
    const Tensor& input = centered ? source : x;
    if (dim == input.dim() - 1) return normalized(input, centered, {}, {}, *eps);
    return normalized(input.movedim(dim, -1), centered, {}, {}, *eps).movedim(-1, dim);
  };
}

// `t` times or plus `other`, where `t` is a norm's result.
Replacement match_parameter(const Matcher& m, const Tensor& t, const Tensor& other, bool is_weight) {
  const Node* norm = m.has_one_reader(t) ? m.producer(t) : nullptr;
  const bool centered = norm && norm->op == &op_native_layer_norm::op;
  if (!norm || (!centered && (norm->op != &op_rms_norm::op || !is_weight)) || t.dtype() != DType::float32 ||
      norm->input("normalized_shape").get<SizeList>().size() != 1 ||
      !is_constant(norm->input("normalized_shape")) || norm->input("eps").is_none() ||
      other.dtype() != t.dtype() || other.shape() != Shape{t.size(-1)} || !has_static_shape(other))
    return {};
  const Tensor weight = norm->input("weight").as<Tensor>();
  if ((is_weight && weight.defined()) || (centered && !norm->input("bias").is_none())) return {};
  return [=, x = norm->inputs[0].get<Tensor>(), eps = norm->input("eps").as<double>()] {
    return normalized(x, centered, is_weight ? other : weight, is_weight ? Tensor() : other, eps);
  };
}

}  // namespace

Replacement match_norm(const Matcher& m, const Node& node) {
  const std::optional<Pointwise> step =
      node.result().dtype() == DType::float32 ? as_pointwise(node) : std::nullopt;
  if (!step) return {};
  const TensorList& x = step->operands;
  if (step->step == PointwiseOp::div) return match_quotient(m, x[0], radicand(m, x[1], false));
  const bool is_product = step->step == PointwiseOp::mul;
  for (int side = 0; side < 2 && (is_product || (step->step == PointwiseOp::add && step->p == 1)); ++side) {
    Replacement found = match_parameter(m, x[side], x[1 - side], is_product);
    if (!found && is_product) found = match_quotient(m, x[side], radicand(m, x[1 - side], true));
    if (found) return found;
  }
  return {};
}

}  // namespace taper::detail
