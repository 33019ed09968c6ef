// Steps: the loops from which every pointwise operator and every epilogue is made. A step reads and
// writes one compute type; a comparison gives 0 or 1 in that type.
#pragma once

#include <taper/dtype.h>

#include <array>
#include <cstdint>
#include <string_view>

namespace taper::detail {

// p and q are the step's constants.
enum class PointwiseOp : uint8_t {
  // One operand.
  identity,
  abs,
  neg,
  sign,
  signbit,
  ceil,
  floor,
  round,
  trunc,
  bitwise_not,
  reciprocal,
  sqrt,
  rsqrt,
  square,
  cube,
  exp,
  expm1,
  log,
  log1p,
  log2,
  log10,
  sin,
  cos,
  tan,
  asin,
  acos,
  atan,
  sinh,
  cosh,
  tanh,
  asinh,
  acosh,
  atanh,
  erf,
  erfc,
  sigmoid,
  silu,
  gelu,
  gelu_tanh,
  hardsigmoid,
  hardswish,
  clamp,       // Into [p, q].
  leaky_relu,  // Slope p.
  softplus,    // With beta p and threshold q.
  special,     // Function p of backends/cpu/kernels/pointwise/special.h.
  // Two operands.
  add,  // a + p * b
  mul,
  div,
  div_trunc,
  div_floor,
  fmod,
  remainder,
  pow,
  atan2,
  copysign,
  maximum,
  minimum,
  eq,
  ne,
  lt,
  le,
  bitwise_and,
  bitwise_or,
  bitwise_xor,
  shift_left,
  shift_right,
  special_of_two,
  // A gradient, and then the activation's input or result, as ATen's operators of these names take them.
  threshold_backward,
  sigmoid_backward,
  tanh_backward,
  silu_backward,
  gelu_backward,
  gelu_tanh_backward,
  // Three operands.
  mul_add,  // a + p * b * c
  where,
  // Only in formulas.
  constant,  // p
  row_sum,
  row_max,
  row_min,
};

std::string_view name_of(PointwiseOp step);
constexpr bool is_reduction(PointwiseOp step) { return step > PointwiseOp::constant; }
constexpr bool is_transcendental(PointwiseOp step) {
  return (step >= PointwiseOp::exp && step <= PointwiseOp::gelu_tanh) || step == PointwiseOp::pow ||
         step == PointwiseOp::atan2 || step == PointwiseOp::softplus || step == PointwiseOp::special ||
         step == PointwiseOp::special_of_two ||
         (step >= PointwiseOp::silu_backward && step <= PointwiseOp::gelu_tanh_backward);
}
constexpr int arity(PointwiseOp step) {
  if (step < PointwiseOp::add || is_reduction(step)) return 1;
  return step < PointwiseOp::mul_add ? 2 : step < PointwiseOp::constant ? 3 : 0;
}

namespace cpu {

// Integer steps read `whole`, all others `real`. A complex step has only p, and `real` holds its two parts.
struct Constants {
  std::array<double, 2> real{};
  std::array<int64_t, 2> whole{};
};
inline constexpr Constants kUnit{{1, 0}, {1, 0}};

// No vector has more lanes.
inline constexpr int64_t kSplat = 16;

// Rows that lie `stride` elements apart. One that is not `wide` has a single value, stored kSplat times.
struct StridedOperand {
  StridedOperand() = default;
  StridedOperand(const void* data, int64_t stride = 0, bool wide = true)
      : data(data), stride(stride), wide(wide) {}
  const void* data;
  int64_t stride;
  bool wide;
};

// `rows` runs of `count` elements, which lie `stride` elements apart in `out`. It may be an input.
struct PointwiseArgs {
  void* out;
  std::array<StridedOperand, 3> in;
  int64_t count;
  Constants constants = kUnit;
  int64_t rows = 1, stride = 0;
};

using PointwiseFunction = void (*)(const PointwiseArgs&);

// Null where the step has no meaning for the type.
PointwiseFunction pointwise_function(PointwiseOp step, DType compute);

}  // namespace cpu
}  // namespace taper::detail
