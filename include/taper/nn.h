// Modules and layers, with PyTorch's names, arguments, initial values and state dict keys.
//
//   struct Net : nn::Module {
//     nn::Conv2d conv = register_module("conv", nn::Conv2d(3, 16, 3, nn::arg("padding", 1)));
//     nn::Linear head = register_module("head", nn::Linear({.in_features = 16, .out_features = 10}));
//     Tensor forward(const Tensor& x) const { return head(relu(conv(x)).mean({2, 3})); }
//   };
#pragma once

#include <taper/nn/activations.h>
#include <taper/nn/linear.h>
#include <taper/nn/losses.h>
#include <taper/nn/module.h>
#include <taper/nn/normalization.h>
#include <taper/nn/pooling.h>
#include <taper/nn/recurrent.h>
#include <taper/nn/sequences.h>
#include <taper/nn/transformer.h>

namespace taper::nn {

// Each initializer fills a tensor in place, without recording a gradient, and returns the tensor.
namespace init {
// Returns the factor on the standard deviation that suits a nonlinearity. `param` is leaky_relu's slope.
double calculate_gain(std::string_view nonlinearity, std::optional<double> param = {});
// Fills with one value.
Tensor constant_(const Tensor& tensor, double val);
// Draws uniformly from `a` to `b`.
Tensor uniform_(const Tensor& tensor, double a = 0, double b = 1,
                const std::optional<Generator>& generator = {});
// Draws from a normal distribution.
Tensor normal_(const Tensor& tensor, double mean = 0, double std = 1,
               const std::optional<Generator>& generator = {});
// Draws from a normal distribution, within the range from `a` to `b`.
Tensor trunc_normal_(const Tensor& tensor, double mean = 0, double std = 1, double a = -2, double b = 2,
                     const std::optional<Generator>& generator = {});
// These draw with the standard deviation gain * sqrt(2 / (fan_in + fan_out)).
Tensor xavier_uniform_(const Tensor& tensor, double gain = 1, const std::optional<Generator>& generator = {});
Tensor xavier_normal_(const Tensor& tensor, double gain = 1, const std::optional<Generator>& generator = {});
// These draw with the standard deviation gain / sqrt(fan), where `mode` chooses the fan. `a` is leaky_relu's
// slope.
Tensor kaiming_uniform_(const Tensor& tensor, double a = 0, std::string_view mode = "fan_in",
                        std::string_view nonlinearity = "leaky_relu",
                        const std::optional<Generator>& generator = {});
Tensor kaiming_normal_(const Tensor& tensor, double a = 0, std::string_view mode = "fan_in",
                       std::string_view nonlinearity = "leaky_relu",
                       const std::optional<Generator>& generator = {});
// Makes the rows orthogonal, or the columns if there are fewer of those.
Tensor orthogonal_(const Tensor& tensor, double gain = 1, const std::optional<Generator>& generator = {});
// Makes a convolution's weight pass on as many input channels as it can, within each of `groups`.
Tensor dirac_(const Tensor& tensor, int64_t groups = 1);
// Draws a matrix from a normal distribution, and zeroes the fraction `sparsity` of each column at random.
Tensor sparse_(const Tensor& tensor, double sparsity, double std = 0.01,
               const std::optional<Generator>& generator = {});
}  // namespace init

namespace utils {
// Scales the gradients so that their joint norm is at most `max_norm`, and returns the norm from before.
Tensor clip_grad_norm_(const TensorList& parameters, double max_norm, double norm_type = 2,
                       bool error_if_nonfinite = false);
// Clamps each element of the gradients to within `clip_value` of zero.
void clip_grad_value_(const TensorList& parameters, double clip_value);
// Returns the norm of all elements of the tensors together.
Tensor get_total_norm(const TensorList& tensors, double norm_type = 2, bool error_if_nonfinite = false);
// Scales the gradients, whose joint norm is `total_norm`, so that it is at most `max_norm`.
void clip_grads_with_norm_(const TensorList& parameters, double max_norm, const Tensor& total_norm);
// Joins the elements of the parameters in one vector.
Tensor parameters_to_vector(const TensorList& parameters);
// Copies such a vector into the parameters.
void vector_to_parameters(const Tensor& vec, const TensorList& parameters);
}  // namespace utils

}  // namespace taper::nn
