#include <taper/nn/pooling.h>
#include <taper/ops.h>

#include "nn/module.h"

namespace taper::nn {

using detail::per_dimension;

template <int kDims>
TensorList MaxPoolNd<kDims>::forward(const Tensor& input) const {
  const MaxPoolOptions& options = this->options();
  const auto pool = [&](auto function) {
    return function(input, per_dimension(options.kernel_size, kDims), per_dimension(options.stride, kDims),
                    per_dimension(options.padding, kDims), per_dimension(options.dilation, kDims),
                    options.ceil_mode);
  };
  if (!options.return_indices) return {pool(std::array{max_pool1d, max_pool2d, max_pool3d}[kDims - 1])};
  const auto [maxima, indices] =
      pool(std::array{max_pool1d_with_indices, max_pool2d_with_indices, max_pool3d_with_indices}[kDims - 1]);
  return {maxima, indices};
}

template <int kDims>
void AvgPoolNd<kDims>::build_(const Placement& /*placement*/) const {
  if (kDims == 1 && this->options().divisor_override)
    detail::fail_type("there is no argument 'divisor_override'");
}

template <int kDims>
Tensor AvgPoolNd<kDims>::forward(const Tensor& input) const {
  const AvgPoolOptions& options = this->options();
  const Shape kernel = per_dimension(options.kernel_size, kDims);
  const Shape stride = per_dimension(options.stride, kDims);
  const Shape padding = per_dimension(options.padding, kDims);
  if constexpr (kDims == 1) {
    return avg_pool1d(input, kernel, stride, padding, options.ceil_mode, options.count_include_pad);
  } else {
    constexpr auto kOperator = kDims == 2 ? avg_pool2d : avg_pool3d;
    return kOperator(input, kernel, stride, padding, options.ceil_mode, options.count_include_pad,
                     options.divisor_override);
  }
}

template <int kDims>
Tensor AdaptiveAvgPoolNd<kDims>::forward(const Tensor& input) const {
  const Shape size = per_dimension(this->options().output_size, kDims);
  if constexpr (kDims == 1)
    return adaptive_avg_pool1d(input, size);
  else if constexpr (kDims == 2)
    return adaptive_avg_pool2d(input, size);
  else
    return adaptive_avg_pool3d(input, size);
}

template <int kDims>
TensorList AdaptiveMaxPoolNd<kDims>::forward(const Tensor& input) const {
  constexpr auto kOperator =
      std::array{adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d}[kDims - 1];
  const auto [maxima, indices] = kOperator(input, per_dimension(this->options().output_size, kDims));
  if (this->options().return_indices) return {maxima, indices};
  return {maxima};
}

template struct MaxPoolNd<1>;
template struct MaxPoolNd<2>;
template struct MaxPoolNd<3>;
template struct AvgPoolNd<1>;
template struct AvgPoolNd<2>;
template struct AvgPoolNd<3>;
template struct AdaptiveAvgPoolNd<1>;
template struct AdaptiveAvgPoolNd<2>;
template struct AdaptiveAvgPoolNd<3>;
template struct AdaptiveMaxPoolNd<1>;
template struct AdaptiveMaxPoolNd<2>;
template struct AdaptiveMaxPoolNd<3>;

}  // namespace taper::nn
