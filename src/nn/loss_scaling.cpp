#include "nn/loss_scaling.h"

#include <taper/autograd.h>
#include <taper/ops.h>

#include <algorithm>
#include <cmath>

namespace taper::detail {

bool unscale_gradients(const TensorList& gradients, float scale) {
  const NoGradGuard no_grad;
  const auto inverse = static_cast<float>(1.0 / scale);
  // Each device keeps its own answer, so that a GPU is waited for only once.
  TensorList are_finite;
  for (const Tensor& gradient : gradients) {
    const Tensor is_finite = gradient.mul_(inverse).isfinite().all();
    const auto same_device = std::ranges::find(are_finite, gradient.device(), &Tensor::device);
    if (same_device == are_finite.end())
      are_finite.push_back(is_finite);
    else
      same_device->logical_and_(is_finite);
  }
  return std::ranges::all_of(are_finite, [](const Tensor& is_finite) { return is_finite.item<bool>(); });
}

void LossScale::update(bool overflowed) {
  if (overflowed) {
    scale = static_cast<float>(scale * backoff_factor);
    steps_without_overflow = 0;
  } else if (++steps_without_overflow >= growth_interval) {
    const auto larger = static_cast<float>(scale * growth_factor);
    if (std::isfinite(larger)) scale = larger;
    steps_without_overflow = 0;
  }
}

}  // namespace taper::detail
