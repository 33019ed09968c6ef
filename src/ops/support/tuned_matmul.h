// The tuned matrix product and convolution, which the plain and the packed operators share.
#pragma once

#include "backends/cpu/kernels/convolution/convolution.h"
#include "ops/support/support.h"

namespace taper::detail {

// Whether the tuned kernels, which compute in float32, take this type.
inline bool fits_float32(DType dtype) { return dtype == DType::float32 || is_half(dtype); }
inline bool is_byte(DType dtype) { return dtype == DType::int8 || dtype == DType::uint8; }

// What follows a product: its bias, which may be undefined, and then a formula whose first input is that sum.
struct Sequel {
  const Tensor& bias;
  std::span<const Tensor> operands = {};
  const FusedProgram& program = kNoProgram;
  const cpu::IntegerTail* integers = nullptr;

  static inline const FusedProgram kNoProgram;
};

void check_epilogue(const FusedProgram& program, std::span<const Tensor> operands, const Shape& result);
// What the formula makes of a product, as a ref.
Tensor after_epilogue(const Tensor& product, const TensorList& operands, const FusedProgram& program);
// Calls `run` with the result and the sequel as matrices, whose columns are dimension `dim` of `out`.
void as_matrices(const Context& c, const Tensor& out, int64_t dim, const Sequel& sequel,
                 FunctionRef<void(const cpu::Pixels&)> run);
cpu::Operand channels_innermost(const Tensor& input);

// Of the weights, joined along their first dimension.
Shape joined_shape(const TensorList& weights);
Tensor unpacked(const Tensor& packed, const Shape& weight);

// `weight` has as many rows as `input` has features, and as many columns as `out`.
void run_linear(const Context& context, const Tensor& out, const Tensor& input,
                const cpu::RightMatrix& weight, const Sequel& sequel);

// Checks that the arguments of a convolution that is not transposed agree.
cpu::Convolution plan_convolution(const Shape& input, const Shape& weight, const Shape& stride,
                                  const Shape& padding, const Shape& dilation, int64_t groups);
inline cpu::Convolution plan_convolution(const Shape& input, const Shape& weight, const ConvParams& conv) {
  return plan_convolution(input, weight, conv.stride, conv.padding, conv.dilation, conv.groups);
}
inline Shape output_shape(const cpu::Convolution& c) {
  return Shape{c.batch, c.out_channels} + c.window.output;
}
// `packed` comes from pack_weight.
void run_convolution(const Context& context, const Tensor& out, const Tensor& input,
                     const cpu::Convolution& convolution, const Tensor& packed, const Sequel& sequel);

}  // namespace taper::detail
