// Separable filters, which work along one spatial dimension at a time. Pooling and resizing are both such
// filters. For each output position along a dimension, its "taps" are the input positions that it reads, with
// their weights.
#pragma once

#include "backends/cpu/kernels/axis.h"
#include "ops/support/support.h"

namespace taper::detail {

// Checks that `t` is one image or a batch of them with no empty spatial dimension, and describes a result
// like `t` with the spatial size `size`.
Spec filtered_spec(const Tensor& t, const Shape& size);

// Applies taps[i] along the i-th spatial dimension. `step` is PointwiseOp::add for a weighted sum, or
// PointwiseOp::maximum.
void filter_image(const Context& context, PointwiseOp step, const Tensor& in,
                  const std::vector<cpu::Taps>& taps, const Tensor& out);

// The gradient of a weighted sum with these taps. `out` has the shape of the filter's input.
void filter_backward(const Context& c, const Tensor& grad, std::vector<cpu::Taps> taps, const Tensor& out);

// The sizes of the last `dims` dimensions.
inline SizeList last_sizes(const Tensor& t, int64_t dims) {
  check(t.dim() >= dims, "shape {} has fewer than {} dimensions", t.shape(), dims);
  return sizes_of(t).slice(t.dim() - dims, t.dim());
}

// Keys' cubic convolution kernel. PyTorch uses a = -0.75, or -0.5 with antialiasing.
template <class T>
T cubic_weight(T distance, std::type_identity_t<T> a) {
  const T x = std::abs(distance);
  if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  if (x < 2) return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a;
  return 0;
}

}  // namespace taper::detail
