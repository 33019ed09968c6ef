#include <taper/nn.h>
#include <taper/ops.h>

#include "nn/module.h"

namespace taper::nn {

Tensor ReLU::forward(const Tensor& input) const { return options().inplace ? relu_(input) : relu(input); }

Tensor ReLU6::forward(const Tensor& input) const { return options().inplace ? relu6_(input) : relu6(input); }

Tensor SELU::forward(const Tensor& input) const { return options().inplace ? selu_(input) : selu(input); }

Tensor SiLU::forward(const Tensor& input) const { return options().inplace ? silu_(input) : silu(input); }

Tensor Mish::forward(const Tensor& input) const { return options().inplace ? mish_(input) : mish(input); }

Tensor Hardsigmoid::forward(const Tensor& input) const {
  return options().inplace ? hardsigmoid_(input) : hardsigmoid(input);
}

Tensor Hardswish::forward(const Tensor& input) const {
  return options().inplace ? hardswish_(input) : hardswish(input);
}

Tensor Sigmoid::forward(const Tensor& input) const { return sigmoid(input); }

Tensor LogSigmoid::forward(const Tensor& input) const { return log_sigmoid(input); }

Tensor Tanh::forward(const Tensor& input) const { return tanh(input); }

Tensor LeakyReLU::forward(const Tensor& input) const {
  const auto& [negative_slope, inplace] = options();
  return inplace ? leaky_relu_(input, negative_slope) : leaky_relu(input, negative_slope);
}

void PReLU::build_(const Placement& placement) const {
  init::constant_(detail::add_parameter(*this, "weight", {options().num_parameters}, placement),
                  options().init);
}

Tensor PReLU::forward(const Tensor& input) const { return prelu(input, weight()); }

Tensor ELU::forward(const Tensor& input) const {
  const auto& [alpha, inplace] = options();
  return inplace ? elu_(input, alpha) : elu(input, alpha);
}

Tensor CELU::forward(const Tensor& input) const {
  const auto& [alpha, inplace] = options();
  return inplace ? celu_(input, alpha) : celu(input, alpha);
}

Tensor GELU::forward(const Tensor& input) const { return gelu(input, options().approximate); }

Tensor GLU::forward(const Tensor& input) const { return glu(input, options().dim); }

Tensor Hardtanh::forward(const Tensor& input) const {
  const auto& [min_val, max_val, inplace] = options();
  return inplace ? hardtanh_(input, min_val, max_val) : hardtanh(input, min_val, max_val);
}

Tensor Softplus::forward(const Tensor& input) const {
  return softplus(input, options().beta, options().threshold);
}

Tensor Softmax::forward(const Tensor& input) const { return softmax(input, options().dim); }

Tensor LogSoftmax::forward(const Tensor& input) const { return log_softmax(input, options().dim); }

}  // namespace taper::nn
