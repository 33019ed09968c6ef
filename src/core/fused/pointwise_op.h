// The primitive operations from which every pointwise operator, fused program and epilogue is made. Each
// back end has its own code for them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace taper::detail {

// An operation reads and writes one compute type, so a comparison gives 0 or 1 in that type. Its operands are
// called a, b and c below, and its two constants p and q. The functions after the list rely on its order.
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
  clamp,       // Clamps into [p, q].
  leaky_relu,  // The slope is p.
  softplus,    // Beta is p, and the threshold is q.
  special,     // p says which special function it is.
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
  // The operands of these are a gradient and the activation's input or result, as in ATen.
  threshold_backward,
  sigmoid_backward,
  tanh_backward,
  silu_backward,
  gelu_backward,
  gelu_tanh_backward,
  // Three operands.
  mul_add,  // a + p * b * c
  where,    // a ? b : c
  // Only fused programs have these. The reductions run along the last dimension.
  constant,  // p
  row_sum,
  row_max,
  row_min,
};

inline constexpr int kPointwiseOpCount = static_cast<int>(PointwiseOp::row_min) + 1;

// Returns the name of the enumerator.
std::string_view name_of(PointwiseOp op);
std::optional<PointwiseOp> find_pointwise_op(std::string_view name);

constexpr bool is_reduction(PointwiseOp op) { return op > PointwiseOp::constant; }

// Returns the operation with which a row reduction combines two elements.
constexpr PointwiseOp combiner_of(PointwiseOp reduction) {
  if (reduction == PointwiseOp::row_sum) return PointwiseOp::add;
  return reduction == PointwiseOp::row_max ? PointwiseOp::maximum : PointwiseOp::minimum;
}

// Whether the operation costs several times as much as an addition.
constexpr bool is_transcendental(PointwiseOp op) {
  return (op >= PointwiseOp::exp && op <= PointwiseOp::gelu_tanh) || op == PointwiseOp::pow ||
         op == PointwiseOp::atan2 || op == PointwiseOp::softplus || op == PointwiseOp::special ||
         op == PointwiseOp::special_of_two ||
         (op >= PointwiseOp::silu_backward && op <= PointwiseOp::gelu_tanh_backward);
}

// Returns the number of operands.
constexpr int arity(PointwiseOp op) {
  if (op < PointwiseOp::add || is_reduction(op)) return 1;
  if (op < PointwiseOp::mul_add) return 2;
  return op == PointwiseOp::constant ? 0 : 3;
}

// The constants p and q, as a kernel takes them. An operation on integers reads `whole`, and any other reads
// `real`. An operation on complex numbers has only p, and `real` holds its real and imaginary parts.
struct PointwiseConstants {
  std::array<double, 2> real{};
  std::array<int64_t, 2> whole{};
};

// p is 1 and q is 0, with which `add` and `mul_add` scale nothing.
inline constexpr PointwiseConstants kUnit{{1, 0}, {1, 0}};

}  // namespace taper::detail
