// gradcheck(), which compares gradients with central differences. A complex number counts as two real ones.
#include "autograd/gradcheck.h"

#include <taper/ops.h>

#include "autograd/tape.h"

namespace taper::detail {
namespace {

using autograd::Options;

TensorList tracked_among(TensorList tensors) {
  std::erase_if(tensors, [](const Tensor& t) { return !is_tracked(t); });
  return tensors;
}

// Like grad(), but an input that the outputs do not depend on gets zeros.
TensorList gradients(const TensorList& outputs, const TensorList& inputs, Options options) {
  options.allow_unused = true;
  TensorList grads = outputs.empty() ? TensorList(inputs.size()) : autograd::grad(outputs, inputs, options);
  for (size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].defined()) grads[i] = zeros_like(inputs[i]);
  }
  return grads;
}

// The Jacobian has a row for each element of the outputs, and a column for each element of the inputs.
Tensor analytical_jacobian(const Tensor& outputs, const TensorList& inputs) {
  TensorList rows;
  for (int64_t i = 0; i < outputs.numel(); ++i)
    rows.push_back(flatten_all(gradients(tracked_among({outputs[i]}), inputs, {.retain_graph = true})));
  return stack(rows);
}

// A view of one element, by its row-major index.
Tensor element_at(const Tensor& t, int64_t index) {
  Tensor element = t;
  for (int64_t d = t.dim() - 1; d >= 0; --d) {
    element = element.select(d, index % t.size(d));
    index /= t.size(d);
  }
  return element;
}

}  // namespace

Tensor flatten_all(const TensorList& tensors) {
  TensorList parts{zeros({0}, DType::float64)};
  for (const Tensor& t : tensors) {
    if (t.defined() && !is_integral(t.dtype()))
      parts.push_back(as_real(t).flatten().to(Device(), DType::float64));
  }
  return cat(parts);
}

void check_jacobian(const TensorFunction& function, const TensorList& inputs,
                    const autograd::Tolerance& tolerance,
                    FunctionRef<Tensor(const Tensor&, const TensorList&)> jacobian_of) {
  const TensorList tracked = tracked_among(inputs);
  check(!tracked.empty(), "gradcheck needs an input that requires grad");
  const GradModeGuard recording(true);
  const Tensor outputs = flatten_all(function(inputs));
  if (outputs.numel() == 0) return;
  const Tensor jacobian = jacobian_of(outputs, tracked);
  // The inputs are perturbed in place, so that a function may also reach them as a module's parameters.
  int64_t column = 0;
  for (size_t which = 0; which < inputs.size(); ++which) {
    if (!is_tracked(inputs[which])) continue;
    const Tensor x = as_real(inputs[which].detach());
    for (int64_t i = 0; i < x.numel(); ++i, ++column) {
      const Tensor element = element_at(x, i);
      const auto original = element.item<double>();
      const auto perturbed_by = [&](double step) {
        element.fill_(original + step);
        Tensor result = flatten_all(function(inputs)).detach();
        element.fill_(original);
        check(result.numel() == outputs.numel(), "finite differences change the size of the result");
        return result;
      };
      const Tensor numerical =
          (perturbed_by(tolerance.eps) - perturbed_by(-tolerance.eps)) / (2 * tolerance.eps);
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

}  // namespace taper::detail

namespace taper::autograd {

using namespace detail;

void gradcheck(const TensorFunction& function, const TensorList& inputs, const Tolerance& tolerance) {
  check_jacobian(function, inputs, tolerance, &analytical_jacobian);
}

void gradgradcheck(const TensorFunction& function, const TensorList& inputs, const Tolerance& tolerance,
                   const TensorList& grad_outputs) {
  const GradModeGuard recording(true);
  TensorList all = inputs;
  all.insert(all.end(), grad_outputs.begin(), grad_outputs.end());
  // The gradients of the outputs become further inputs. They are random unless the caller gave them.
  const Generator generator(0);
  const TensorList without_gradient = grad_outputs.empty() ? tracked_among(function(inputs)) : TensorList();
  for (const Tensor& output : without_gradient) {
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
