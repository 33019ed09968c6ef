// Adafactor and Muon, whose steps treat a parameter as a matrix.
#include <cmath>

#include "core/dispatch/op.h"
#include "nn/optimizers/steps.h"
#include "nn/optimizers/update.h"

namespace taper::detail {
namespace {

// The root mean square of the elements, as a 0-d tensor, so that a device need not wait for it.
Tensor root_mean_square(const Tensor& t) {
  return linalg_vector_norm(t) / std::sqrt(static_cast<double>(t.numel()));
}

double machine_epsilon(DType dtype) {
  if (dtype == DType::float64) return 0x1p-52;
  if (dtype == DType::float32) return 0x1p-23;
  return dtype == DType::float16 ? 0x1p-10 : 0x1p-7;
}

struct AdafactorOperands {
  Tensor param;
  Tensor grad;
  double step;
  // The average squares of a matrix's rows and of its columns. For a vector, `rows` has those of its
  // elements.
  Tensor rows;
  Tensor columns;
};

// Updates the average squares, and returns the gradient over the root of its estimated square.
Tensor normalized_gradient(const AdafactorOperands& x, const optim::Options& options) {
  const double eps = options.eps1.value_or(machine_epsilon(x.param.dtype()));
  const double weight = std::pow(x.step, options.beta2_decay);
  Tensor squares = square(x.grad);
  TensorList inputs{x.grad, x.rows};
  if (x.columns.defined()) {
    x.rows.lerp_(mean(squares, {-1}, true), weight);
    x.columns.lerp_(mean(squares, {-2}, true), weight);
    inputs = {x.grad, x.rows / clamp_min(mean(x.rows, {-2}, true), eps), x.columns};
  } else {
    x.rows.lerp_(squares, weight);
  }
  squares = {};
  FusedProgram formula(std::ssize(inputs));
  const FusedValue estimate =
      x.columns.defined() ? FusedValue(formula, 1) * FusedValue(formula, 2) : FusedValue(formula, 1);
  const FusedValue root = estimate.clamp(eps * eps, INFINITY).sqrt();
  formula.append(PointwiseOp::div, {0, root.id()});
  return fused(inputs, formula, x.grad.dtype());
}

void step_adafactor(const AdafactorOperands& x, const optim::Options& options) {
  if (x.param.numel() == 0) return;
  const double rate = std::min(options.lr, 1 / std::sqrt(x.step));
  const Tensor change = normalized_gradient(x, options);
  const Tensor size =
      clamp_min(root_mean_square(x.param), options.eps2) / clamp_min(root_mean_square(change) / options.d, 1);
  if (const double decay = options.weight_decay.value_or(0); decay != 0) x.param.mul_(1 - options.lr * decay);
  x.param.addcmul_(change, size, options.maximize ? rate : -rate);
}

// Returns a * x + b * y in one pass, rounded once.
Tensor weighted_sum(double a, const Tensor& x, double b, const Tensor& y) {
  FusedProgram formula(2);
  (FusedValue(formula, 0) * a).plus(b, FusedValue(formula, 1));
  return fused({x, y}, formula, x.dtype());
}

// Brings the singular values near 1 by the Newton-Schulz iteration, which applies an odd polynomial to them.
// As in PyTorch, it computes in bfloat16.
Tensor orthogonalized(const Tensor& matrix, const optim::Options& options) {
  const auto [linear, cubic, quintic] = options.ns_coefficients;
  const bool is_tall = matrix.size(0) > matrix.size(1);
  Tensor x = (is_tall ? matrix.t() : matrix).contiguous().to(DType::bfloat16);
  x = x / clamp_min(linalg_vector_norm(x), options.eps);
  for (int64_t i = 0; i < options.ns_steps; ++i) {
    const Tensor gram = mm(x, x.t());
    const Tensor factor = weighted_sum(cubic, gram, quintic, mm(gram, gram.t()));
    // The matmul needs the columns contiguous, and only float32 has a fast transpose.
    const Tensor columns = x.to(DType::float32).t().contiguous().to(DType::bfloat16);
    x = weighted_sum(linear, x, 1, mm(factor, columns.t()));
  }
  x = x.to(matrix.dtype());
  return is_tall ? x.t() : x;
}

void step_muon(const Tensor& param, const Tensor& grad, const Tensor& momentum,
               const optim::Options& options) {
  if (param.numel() == 0) return;
  momentum.lerp_(grad, 1 - options.momentum);
  const Tensor change =
      orthogonalized(options.nesterov ? lerp(grad, momentum, options.momentum) : momentum, options);
  const auto rows = static_cast<double>(param.size(0));
  const auto columns = static_cast<double>(param.size(1));
  const double scale = options.match_rms_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                               : std::sqrt(std::max(1.0, rows / columns));
  param.mul_(1 - options.lr * options.weight_decay.value_or(0)).add_(change, -options.lr * scale);
}

}  // namespace

std::function<void()> prepare_adafactor(const TensorList& params, const optim::Options& options,
                                        const GroupState& state) {
  std::vector<AdafactorOperands> all;
  for (size_t i = 0; i < params.size(); ++i) {
    const Tensor grad = params[i].grad();
    if (!grad.defined()) continue;
    const auto state_of = [&](const char* key) { return state_or_filled(state, i, key, params[i]); };
    const bool is_matrix = params[i].dim() > 1;
    all.push_back({params[i], grad, count_step(state, i, params[i]),
                   state_of(is_matrix ? "row_var" : "variance"), is_matrix ? state_of("col_var") : Tensor()});
  }
  return [options, all = std::move(all)] {
    for (const AdafactorOperands& operands : all) step_adafactor(operands, options);
  };
}

std::function<void()> prepare_muon(const TensorList& params, const optim::Options& options,
                                   const GroupState& state) {
  std::vector<std::array<Tensor, 3>> all;
  for (size_t i = 0; i < params.size(); ++i) {
    const Tensor grad = params[i].grad();
    if (!grad.defined()) continue;
    check_parameter(Method::muon, params[i]);
    all.push_back({params[i], grad, state_or_filled(state, i, "momentum_buffer", params[i])});
  }
  return [options, all = std::move(all)] {
    for (const auto& [param, grad, momentum] : all) step_muon(param, grad, momentum, options);
  };
}

}  // namespace taper::detail
