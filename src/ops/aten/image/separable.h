// Filters that treat each of an image's last dimensions on its own: pooling and resizing.
#pragma once

#include "backends/cpu/kernels/axis.h"
#include "ops/support/support.h"

namespace taper::detail {

// Checks that `t` is one image or a batch of them with no empty spatial dimension, and gives it that size.
Spec filtered_spec(const Tensor& t, const Shape& size);

// Applies taps[i] along the i-th of the last taps.size() dimensions, with PointwiseOp::add or
// PointwiseOp::maximum.
void filter_image(const Context& context, PointwiseOp step, const Tensor& in,
                  const std::vector<cpu::Taps>& taps, const Tensor& out);

// The transpose of a linear filter, which is its gradient.
void filter_backward(const Context& c, const Tensor& grad, std::vector<cpu::Taps> taps, const Tensor& out);
// The sizes of the last dimensions.
inline SizeList last_sizes(const Tensor& t, int64_t dims) {
  check(t.dim() >= dims, "shape {} has fewer than {} dimensions", t.shape(), dims);
  return sizes_of(t).slice(t.dim() - dims, t.dim());
}

// Keys' cubic convolution kernel.
template <class T>
T cubic_weight(T distance, std::type_identity_t<T> a) {
  const T x = std::abs(distance);
  return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : x < 2 ? ((a * x - 5 * a) * x + 8 * a) * x - 4 * a : 0;
}

}  // namespace taper::detail
