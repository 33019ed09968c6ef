// Connects operators to the CPU's matmul and convolution kernels. The ATen operators and Taper's packed ones
// share this code.
#pragma once

#include <span>

#include "backends/cpu/kernels/convolution/convolution.h"
#include "ops/support/support.h"

namespace taper::detail {

// Whether the tuned kernels, which compute in float32, take this type.
inline bool fits_float32(DType dtype) { return dtype == DType::float32 || is_half(dtype); }
inline bool is_byte(DType dtype) { return dtype == DType::int8 || dtype == DType::uint8; }

// An operator's arguments that make up a cpu::Epilogue.
struct EpilogueArgs {
  static inline const FusedProgram kNoProgram;

  const Tensor& bias;  // May be undefined.
  // Input 0 of the program is the matmul's result with its bias, and the other inputs are the operands.
  std::span<const Tensor> operands = {};
  const FusedProgram& program = kNoProgram;
  const cpu::QuantizedEpilogue* quantized = nullptr;
  // Whether the matmul driver writes `out` itself, as dense bfloat16. See cpu::Epilogue::rounded.
  bool rounds_result = false;
};

// Checks that the program can be the epilogue of a result of that shape.
void check_epilogue(const FusedProgram& program, std::span<const Tensor> operands, const Shape& result);
// Applies an epilogue's program to a result by ordinary operators, as a ref must.
Tensor after_epilogue(const Tensor& result, const TensorList& operands, const FusedProgram& program);

// Calls `run` with `out` and its epilogue as matrices, whose columns are dimension `dim` of `out`. Where
// `out` is not such a float32 matrix in memory, `run` writes a temporary one that is then copied.
void as_matrices(const Context& context, const Tensor& out, int64_t dim, const EpilogueArgs& epilogue,
                 FunctionRef<void(const cpu::ResultMatrix&)> run);

// Views [batch, channels, spatial...] as [batch, spatial..., channels].
cpu::Operand channels_innermost(const Tensor& input);

// Returns the shape of the weights joined along their first dimension.
Shape joined_shape(const TensorList& weights);

// A packed tensor is what pack_weight or pack_words returns: [groups, panels, depth, width], with a word in
// each element. Its dtype is float32 whatever the words hold, so the operator's other arguments must give
// their format.
//
// Returns the first group as the kernels take it.
cpu::PackedWeight as_packed_weight(const Tensor& packed,
                                   cpu::NumberFormat format = cpu::NumberFormat::float32);
// The same for a float32 weight with `depth` values in a column, which may be balanced.
cpu::PackedWeight as_float_weight(const Tensor& packed, int64_t depth);
// Whether the packed tensor of a weight of that shape is balanced for the paired kernel. Its depth then
// includes the rows of a header.
bool is_balanced(const Tensor& packed, const Shape& weight);
// Returns the words of a packed tensor in the order of a weight of that shape. The panels may have any width.
Tensor unpacked(const Tensor& packed, const Shape& weight);

// `weight` has a row for each feature of `input`, and a column for each feature of `out`.
void run_linear(const Context& context, const Tensor& out, const Tensor& input,
                const cpu::RightMatrix& weight, const EpilogueArgs& epilogue);

// Checks that the arguments of a convolution that is not transposed agree, and returns its sizes.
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
                     const cpu::Convolution& convolution, const Tensor& packed, const EpilogueArgs& epilogue);

}  // namespace taper::detail
