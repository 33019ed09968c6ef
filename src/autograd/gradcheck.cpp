// Checking gradients against central differences. A complex number counts as two real ones.
#include <taper/autograd.h>
#include <taper/ops.h>

#include "core/dispatch/tracking.h"

namespace taper::autograd {
namespace {

using namespace detail;

Tensor as_real(const Tensor& t) { return is_complex(t.dtype()) ? view_as_real(t) : t; }

// The elements of all that can have a gradient, in one vector.
Tensor joined(const TensorList& tensors) {
  TensorList parts{zeros({0}, DType::float64)};
  for (const Tensor& t : tensors) {
    if (t.defined() && !is_integral(t.dtype()))
      parts.push_back(as_real(t).flatten().to(Device(), DType::float64));
  }
  return cat(parts);
}

TensorList tracked_among(TensorList tensors) {
  std::erase_if(tensors, [](const Tensor& t) { return !is_tracked(t); });
  return tensors;
}

TensorList gradients(const TensorList& outputs, const TensorList& inputs, Options options) {
  options.allow_unused = true;
  TensorList grads = outputs.empty() ? TensorList(inputs.size()) : grad(outputs, inputs, options);
  for (size_t i = 0; i < grads.size(); ++i) grads[i] = grads[i].defined() ? grads[i] : zeros_like(inputs[i]);
  return grads;
}

// A row for each element of the outputs, and a column for each of the inputs.
Tensor analytical_jacobian(const Tensor& outputs, const TensorList& inputs) {
  TensorList rows;
  for (int64_t i = 0; i < outputs.numel(); ++i)
    rows.push_back(joined(gradients(tracked_among({outputs[i]}), inputs, {.retain_graph = true})));
  return stack(rows);
}

}  // namespace

void gradcheck(const TensorFunction& function, const TensorList& inputs, const Tolerance& tolerance) {
  const TensorList tracked = tracked_among(inputs);
  check(!tracked.empty(), "gradcheck needs an input that requires grad");
  const GradModeGuard recording(true);
  const Tensor outputs = joined(function(inputs));
  if (outputs.numel() == 0) return;
  const Tensor jacobian = analytical_jacobian(outputs, tracked);
  // The inputs themselves are moved, so that a function may also reach them as a module's parameters.
  for (int64_t which = 0, column = 0; which < std::ssize(inputs); ++which) {
    if (!is_tracked(inputs[which])) continue;
    const Tensor x = as_real(inputs[which].detach());
    for (int64_t i = 0; i < x.numel(); ++i, ++column) {
      Tensor element = x;
      for (int64_t d = x.dim() - 1, rest = i; d >= 0; rest /= x.size(d--))
        element = element.select(d, rest % x.size(d));
      const auto original = element.item<double>();
      const auto moved_by = [&](double step) {
        element.fill_(original + step);
        Tensor result = joined(function(inputs)).detach();
        element.fill_(original);
        check(result.numel() == outputs.numel(), "finite differences change the size of the result");
        return result;
      };
      const Tensor numerical = (moved_by(tolerance.eps) - moved_by(-tolerance.eps)) / (2 * tolerance.eps);
      const Tensor analytical = jacobian.select(1, column);
      const Tensor agrees = isclose(analytical, numerical, tolerance.rtol, tolerance.atol);
      if (all(agrees).item<bool>()) continue;
      const auto row = argmin(agrees.to(DType::int64)).item<int64_t>();
      fail(
          "the derivative of output element {} by element {} of input {} is {}, but finite differences give "
          "{}",
          row, i, which, analytical[row].item<double>(), numerical[row].item<double>());
    }
  }
}

void gradgradcheck(const TensorFunction& function, const TensorList& inputs, const Tolerance& tolerance,
                   const TensorList& grad_outputs) {
  const GradModeGuard recording(true);
  TensorList all = inputs;
  all.insert(all.end(), grad_outputs.begin(), grad_outputs.end());
  const Generator generator(0);
  for (const Tensor& output : grad_outputs.empty() ? tracked_among(function(inputs)) : TensorList()) {
    all.push_back(empty(output.shape(), output.dtype(), std::nullopt, output.device()));
    as_real(all.back()).uniform_(-1, 1, generator);
    all.back().requires_grad_();
  }
  const auto first_order = [&](const TensorList& given) {
    const TensorList own(given.begin(), given.begin() + std::ssize(inputs));
    return gradients(
        tracked_among(function(own)), tracked_among(own),
        {.grad_outputs = {given.begin() + std::ssize(inputs), given.end()}, .create_graph = true});
  };
  gradcheck(first_order, all, tolerance);
}

}  // namespace taper::autograd
