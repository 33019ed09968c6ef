// The initializers of taper::nn::init.
#include <taper/nn.h>
#include <taper/ops.h>

#include <cmath>
#include <numbers>

#include "core/dispatch/tracking.h"
#include "core/promotion.h"
#include "core/random.h"
#include "nn/functional.h"

namespace taper::nn::init {
namespace {

using namespace detail;
using OptionalGenerator = const std::optional<Generator>&;

double xavier_deviation(const Tensor& t, double gain) {
  const auto [in, out] = fans_of(t);
  return gain * std::sqrt(2 / std::max(static_cast<double>(in + out), 1.0));
}

double kaiming_deviation(const Tensor& t, double slope, std::string_view mode,
                         std::string_view nonlinearity) {
  check(mode == "fan_in" || mode == "fan_out", "the mode must be 'fan_in' or 'fan_out', not '{}'", mode);
  const auto [in, out] = fans_of(t);
  return calculate_gain(nonlinearity, slope) /
         std::sqrt(std::max(static_cast<double>(mode == "fan_in" ? in : out), 1.0));
}

// Draws from the uniform distribution around zero that has this standard deviation.
Tensor uniform_by_deviation(const Tensor& t, double deviation, OptionalGenerator generator) {
  return init::uniform_(t, -std::numbers::sqrt3 * deviation, std::numbers::sqrt3 * deviation, generator);
}

// Draws a standard normal value in [low, high] by rejection. Plain normal draws would seldom hit a range that
// is short or far out, so such ranges get the uniform and exponential proposals of Robert (1995).
double draw_between(Draws& draws, double low, double high) {
  if (high <= 0) return -draw_between(draws, -high, -low);
  const double nearest = std::max(low, 0.0);  // The point of the range where the density is highest.
  const double rate = (nearest + std::sqrt(nearest * nearest + 4)) / 2;
  const bool is_short = (high - low) * rate < 2;
  for (;;) {
    double x = 0;
    double penalty = 0;  // The proposal is accepted with probability exp(-penalty / 2).
    if (is_short) {
      x = low + (high - low) * draws.uniform();
      penalty = x * x - nearest * nearest;
    } else if (low < 0) {
      x = draws.normal();
    } else {
      x = low - std::log1p(-draws.uniform()) / rate;
      penalty = (x - rate) * (x - rate);
    }
    if (x >= low && x <= high && (penalty == 0 || draws.uniform() < std::exp(-penalty / 2))) return x;
  }
}

}  // namespace

double calculate_gain(std::string_view nonlinearity, std::optional<double> param) {
  if (nonlinearity == "linear" || nonlinearity == "sigmoid" || nonlinearity.starts_with("conv")) return 1;
  if (nonlinearity == "tanh") return 5.0 / 3;
  if (nonlinearity == "selu") return 0.75;
  check(nonlinearity == "relu" || nonlinearity == "leaky_relu", "the nonlinearity '{}' has no known gain",
        nonlinearity);
  const double slope = nonlinearity == "relu" ? 0 : param.value_or(0.01);
  return std::sqrt(2 / (1 + std::pow(slope, 2)));
}

Tensor constant_(const Tensor& tensor, double val) {
  const NoGrad no_grad;
  return tensor.fill_(val);
}

Tensor uniform_(const Tensor& tensor, double a, double b, OptionalGenerator generator) {
  const NoGrad no_grad;
  return tensor.uniform_(a, b, generator);
}

Tensor normal_(const Tensor& tensor, double mean, double std, OptionalGenerator generator) {
  const NoGrad no_grad;
  return tensor.normal_(mean, std, generator);
}

Tensor trunc_normal_(const Tensor& tensor, double mean, double std, double a, double b,
                     OptionalGenerator generator) {
  const double low = (a - mean) / std;
  const double high = (b - mean) / std;
  check(std > 0 && low < high && low < 1e100 && high > -1e100,
        "the deviation must be positive, and {} less than {}", a, b);
  if (tensor.device().is_meta() || tensor.device().is_fake()) return tensor;
  const Tensor values = empty(tensor.shape(), DType::float64, std::nullopt, Device());
  auto* first = values.data<double>();
  std::generate_n(first, values.numel(), [&] {
    Draws draws(generator);
    return mean + std * draw_between(draws, low, high);
  });
  const NoGrad no_grad;
  return tensor.copy_(values);
}

Tensor xavier_uniform_(const Tensor& tensor, double gain, OptionalGenerator generator) {
  return uniform_by_deviation(tensor, xavier_deviation(tensor, gain), generator);
}

Tensor xavier_normal_(const Tensor& tensor, double gain, OptionalGenerator generator) {
  return init::normal_(tensor, 0, xavier_deviation(tensor, gain), generator);
}

Tensor kaiming_uniform_(const Tensor& tensor, double a, std::string_view mode, std::string_view nonlinearity,
                        OptionalGenerator generator) {
  return uniform_by_deviation(tensor, kaiming_deviation(tensor, a, mode, nonlinearity), generator);
}

Tensor kaiming_normal_(const Tensor& tensor, double a, std::string_view mode, std::string_view nonlinearity,
                       OptionalGenerator generator) {
  return init::normal_(tensor, 0, kaiming_deviation(tensor, a, mode, nonlinearity), generator);
}

// This is the Gram-Schmidt process. A second pass over each row makes the rows orthogonal up to rounding.
Tensor orthogonal_(const Tensor& tensor, double gain, OptionalGenerator generator) {
  fans_of(tensor);  // It refuses a tensor of fewer than two dimensions.
  if (tensor.numel() == 0) return tensor;
  const NoGrad no_grad;
  const auto [count, length] = std::minmax({tensor.size(0), tensor.numel() / tensor.size(0)});
  const Tensor rows = empty({count, length}, DType::float64).normal_(0, 1, generator);
  for (int64_t i = 0; i < count; ++i) {
    const Tensor earlier = rows.slice(0, 0, i);
    for (int pass = 0; pass < 2; ++pass) rows[i].sub_(matmul(matmul(earlier, rows[i]), earlier));
    rows[i].div_(linalg_vector_norm(rows[i]));
  }
  return tensor.copy_((count == tensor.size(0) ? rows : rows.t()).reshape(tensor.shape()) * gain);
}

Tensor dirac_(const Tensor& tensor, int64_t groups) {
  check(tensor.dim() >= 3 && tensor.dim() <= 5,
        "a convolution's weight has 3 to 5 dimensions, not the shape {}", tensor.shape());
  check(groups > 0 && tensor.size(0) % groups == 0, "{} output channels cannot form {} groups",
        tensor.size(0), groups);
  const NoGrad no_grad;
  Tensor centres = tensor.zero_();
  if (tensor.numel() == 0) return tensor;
  while (centres.dim() > 2) centres = centres.select(2, centres.size(2) / 2);
  centres.unflatten(0, {groups, tensor.size(0) / groups}).diagonal(0, 1, 2).fill_(1);
  return tensor;
}

Tensor sparse_(const Tensor& tensor, double sparsity, double std, OptionalGenerator generator) {
  check(tensor.dim() == 2, "expected a matrix, not the shape {}", tensor.shape());
  check(sparsity >= 0 && sparsity <= 1, "the sparsity must be from 0 to 1, not {}", sparsity);
  const NoGrad no_grad;
  const auto zeros_per_column =
      static_cast<int64_t>(std::ceil(sparsity * static_cast<double>(tensor.size(0))));
  tensor.normal_(0, std, generator);
  const Tensor shuffled = argsort(empty(tensor.shape(), DType::float64).uniform_(0, 1, generator), 0);
  return tensor.masked_fill_((shuffled < zeros_per_column).to(tensor.device()), 0);
}

}  // namespace taper::nn::init
