// The functions of taper::nn::utils.
#include <taper/nn.h>
#include <taper/ops.h>

#include <cmath>

#include "base/check.h"
#include "core/dispatch/mode.h"

namespace taper::nn::utils {

Tensor get_total_norm(const TensorList& tensors, double norm_type, bool error_if_nonfinite) {
  if (tensors.empty()) return zeros({});
  const detail::NoGrad no_grad;
  TensorList norms;
  for (const Tensor& t : tensors) norms.push_back(linalg_vector_norm(t, norm_type).to(tensors[0].device()));
  Tensor total = linalg_vector_norm(stack(norms), norm_type);
  if (error_if_nonfinite) {
    const auto norm = total.item<double>();
    detail::check(std::isfinite(norm), "the norm of the gradients is {}, so they cannot be clipped", norm);
  }
  return total;
}

void clip_grads_with_norm_(const TensorList& parameters, double max_norm, const Tensor& total_norm) {
  if (total_norm.device().is_fake()) return;  // Scaling in place would take no memory.
  const detail::EagerScope eagerly;
  const detail::NoGrad no_grad;
  // As in PyTorch, a norm of NaN makes every gradient NaN.
  const double factor = max_norm / (total_norm.item<double>() + 1e-6);
  if (factor >= 1) return;
  for (const Tensor& parameter : parameters)
    if (const Tensor grad = parameter.grad(); grad.defined()) grad.mul_(factor);
}

Tensor parameters_to_vector(const TensorList& parameters) {
  TensorList flat;
  for (const Tensor& parameter : parameters) flat.push_back(parameter.flatten());
  return cat(flat);
}

void vector_to_parameters(const Tensor& vec, const TensorList& parameters) {
  int64_t count = 0;
  for (const Tensor& parameter : parameters) count += parameter.numel();
  detail::check(vec.dim() == 1 && vec.numel() >= count,
                "the parameters have {} elements, but the vector has the shape {}", count, vec.shape());
  const detail::NoGrad no_grad;
  int64_t next = 0;
  for (const Tensor& parameter : parameters) {
    parameter.copy_(vec.narrow(0, next, parameter.numel()).reshape(parameter.shape()));
    next += parameter.numel();
  }
}

}  // namespace taper::nn::utils
