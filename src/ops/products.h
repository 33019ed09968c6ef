// The float32 matrix product and convolution, which the plain and the packed operators share.
#pragma once

#include "cpu/convolution.h"
#include "ops/support.h"

namespace taper::detail {

// Whether the tuned kernels, which compute in float32, take this type.
inline bool fits_float32(DType dtype) { return dtype == DType::float32 || is_half(dtype); }

// What follows a product: activation(product + bias + residual). Either tensor may be undefined.
struct Tail {
  Tensor bias, residual = {};
  Step activation = Step::identity;
  double p = 0, q = 0;
};

// `weight` has as many rows as `input` has features, and as many columns as `out`.
void run_linear(const Context& context, const Tensor& out, const Tensor& input,
                const cpu::RightMatrix& weight, const Tail& tail);

// Checks that the arguments of a convolution that is not transposed agree.
cpu::Convolution plan_convolution(const Shape& input, const Shape& weight, const Shape& stride,
                                  const Shape& padding, const Shape& dilation, int64_t groups);
inline Shape output_shape(const cpu::Convolution& c) {
  return Shape{c.batch, c.out_channels} + c.window.output;
}
// `packed` comes from pack_weight.
void run_convolution(const Context& context, const Tensor& out, const Tensor& input,
                     const cpu::Convolution& convolution, const Tensor& packed, const Tail& tail);

}  // namespace taper::detail
