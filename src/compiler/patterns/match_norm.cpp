// Recognizes norms that a model spells out. x / sqrt(mean(x^2) + eps) along one dimension is an RMS norm, and
// it is a layer norm if x has had its mean subtracted. A weight and then a bias that follow the norm are
// moved into it, each when its own node is visited.
#include <taper/ops.h>

#include <cmath>

#include "compiler/patterns/patterns.h"

namespace taper::detail {
namespace {

// Looks through what changes nothing: a reshape to the same shape, or a factor of 1.
Tensor skip_noops(const Matcher& m, const Tensor& t) {
  if (const Tensor source = m.noop_reshaped_from(t); source.defined()) return skip_noops(m, source);
  const std::optional<Scaling> scaling = m.scaling_of(t);
  return scaling && scaling->number == 1 ? skip_noops(m, scaling->source) : t;
}

// If `t` is a sum with keepdim that is divided by the number of its terms, returns that sum.
std::optional<DimReduction> match_mean(const Matcher& m, const Tensor& t) {
  const std::optional<Scaling> scaling = m.scaling_of(skip_noops(m, t));
  if (!scaling) return std::nullopt;
  const Node* node = m.producer(scaling->source);
  std::optional<DimReduction> sum = node ? match_dim_reduction(*node) : std::nullopt;
  if (!sum || sum->op != PointwiseOp::row_sum || !sum->keepdim || !m.sizes().is_fixed(sum->input, sum->dim))
    return std::nullopt;
  const auto count = static_cast<double>(sum->input.size(sum->dim));
  return std::abs(scaling->factor() * count - 1) < 1e-7 ? sum : std::nullopt;
}

// If `t` is x - mean(x) along `dim`, returns x.
Tensor centered_from(const Matcher& m, const Tensor& t, int64_t dim) {
  const std::optional<PointwiseCall> difference = m.pointwise_of(t, PointwiseOp::add);
  if (!difference || difference->p != -1) return {};
  const std::optional<DimReduction> mean = match_mean(m, difference->operands[1]);
  return mean && mean->dim == dim && is_same_value(mean->input, difference->operands[0]) ? mean->input
                                                                                         : Tensor();
}

// If `t` is x^2 or x * x, returns x.
Tensor squared_from(const Matcher& m, const Tensor& t) {
  const std::optional<PointwiseCall> call = m.pointwise_of(t);
  if (!call) return {};
  const TensorList& x = call->operands;
  const bool is_square =
      call->op == PointwiseOp::square || (call->op == PointwiseOp::mul && is_same_value(x[0], x[1]));
  return is_square ? x[0] : Tensor();
}

// If `t` is sqrt(x), returns x.
Tensor sqrt_argument(const Matcher& m, const Tensor& t) {
  const std::optional<PointwiseCall> call = m.pointwise_of(skip_noops(m, t), PointwiseOp::sqrt);
  return call ? call->operands[0] : Tensor();
}

// If `t` is 1 / sqrt(x), however that is spelled, returns x.
Tensor rsqrt_argument(const Matcher& m, const Tensor& t) {
  const std::optional<PointwiseCall> call = m.pointwise_of(skip_noops(m, t));
  if (!call) return {};
  if (call->op == PointwiseOp::rsqrt) return call->operands[0];
  const bool is_reciprocal = call->op == PointwiseOp::reciprocal ||
                             (call->op == PointwiseOp::div && as_number(call->operands[0]) == 1);
  return is_reciprocal ? sqrt_argument(m, call->operands.back()) : Tensor();
}

// A layer norm or an RMS norm over the last dimension. Only a layer norm has a bias.
struct LastDimNorm {
  Tensor call() const {
    if (is_layer_norm) return native_layer_norm(input, {input.size(-1)}, weight, bias, eps)[0];
    return rms_norm(input, {input.size(-1)}, weight, eps);
  }

  Tensor input;
  bool is_layer_norm;
  double eps;
  Tensor weight = {};
  Tensor bias = {};
};

std::optional<LastDimNorm> match_last_dim_norm(const Node* node) {
  const auto is_one_static_size = [](const SizeList& shape) {
    return shape.size() == 1 && is_constant(shape);
  };
  if (const auto norm = match<nodes::native_layer_norm>(node);
      norm && is_one_static_size(norm->normalized_shape))
    return LastDimNorm{norm->input, true, norm->eps.value(), norm->weight, norm->bias};
  if (const auto norm = match<nodes::rms_norm>(node);
      norm && is_one_static_size(norm->normalized_shape) && norm->eps)
    return LastDimNorm{norm->input, false, norm->eps->value(), norm->weight};
  return std::nullopt;
}

// Matches `numerator / sqrt(variance_plus_eps)`.
Replacement match_normalization(const Matcher& m, const Tensor& numerator, const Tensor& variance_plus_eps) {
  const std::optional<PointwiseCall> sum = m.pointwise_of(variance_plus_eps, PointwiseOp::add);
  if (!sum || sum->p != 1) return {};
  const int eps_side = as_number(sum->operands[0]) ? 0 : 1;
  const std::optional<double> eps = as_number(sum->operands[eps_side]);
  const std::optional<DimReduction> mean = match_mean(m, sum->operands[1 - eps_side]);
  if (!eps || !mean) return {};
  const Tensor squared = squared_from(m, mean->input);
  if (!squared.defined()) return {};

  // A model may subtract the mean twice: once for the variance, and once for the numerator.
  const int64_t dim = mean->dim;
  const Tensor source = centered_from(m, squared, dim);
  const Tensor numerator_source = centered_from(m, numerator, dim);
  const bool is_centered =
      source.defined() && numerator_source.defined() && is_same_value(source, numerator_source);
  if (!is_centered && !is_same_value(numerator, squared)) return {};
  LastDimNorm norm{.input = is_centered ? source : numerator, .is_layer_norm = is_centered, .eps = *eps};
  return [norm, dim]() mutable {
    if (dim == norm.input.dim() - 1) return norm.call();
    norm.input = norm.input.movedim(dim, -1);
    return norm.call().movedim(-1, dim);
  };
}

// Matches `t * parameter` or `t + parameter`, where `t` is the result of a norm that can still take the
// parameter.
Replacement match_norm_parameter(const Matcher& m, const Tensor& t, const Tensor& parameter, bool is_weight) {
  if (!m.has_one_reader(t)) return {};
  const Node* producer = m.producer(t);
  if (!calls<nodes::native_layer_norm, nodes::rms_norm>(producer) || t.dtype() != DType::float32 ||
      parameter.dtype() != t.dtype() || parameter.shape() != Shape{t.size(-1)} ||
      !has_static_shape(parameter))
    return {};
  std::optional<LastDimNorm> norm = match_last_dim_norm(producer);
  if (!norm || norm->bias.defined()) return {};
  if (is_weight && !norm->weight.defined())
    norm->weight = parameter;
  else if (!is_weight && norm->is_layer_norm)
    norm->bias = parameter;
  else
    return {};
  return [norm = *norm] { return norm.call(); };
}

}  // namespace

Replacement match_norm(const Matcher& m, const Node& node) {
  const std::optional<PointwiseCall> call = match_float32_pointwise(node);
  if (!call) return {};
  const TensorList& x = call->operands;
  if (call->op == PointwiseOp::div) return match_normalization(m, x[0], sqrt_argument(m, x[1]));
  const bool is_mul = call->op == PointwiseOp::mul;
  if (!is_mul && (call->op != PointwiseOp::add || call->p != 1)) return {};
  for (const int side : {0, 1}) {
    Replacement found = match_norm_parameter(m, x[side], x[1 - side], is_mul);
    if (!found && is_mul) found = match_normalization(m, x[side], rsqrt_argument(m, x[1 - side]));
    if (found) return found;
  }
  return {};
}

}  // namespace taper::detail
