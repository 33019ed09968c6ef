#include "core/fused/pointwise_op.h"

#include <algorithm>

namespace taper::detail {
namespace {

constexpr auto kPointwiseOpNames = std::to_array<std::string_view>({"identity",
                                                                    "abs",
                                                                    "neg",
                                                                    "sign",
                                                                    "signbit",
                                                                    "ceil",
                                                                    "floor",
                                                                    "round",
                                                                    "trunc",
                                                                    "bitwise_not",
                                                                    "reciprocal",
                                                                    "sqrt",
                                                                    "rsqrt",
                                                                    "square",
                                                                    "cube",
                                                                    "exp",
                                                                    "expm1",
                                                                    "log",
                                                                    "log1p",
                                                                    "log2",
                                                                    "log10",
                                                                    "sin",
                                                                    "cos",
                                                                    "tan",
                                                                    "asin",
                                                                    "acos",
                                                                    "atan",
                                                                    "sinh",
                                                                    "cosh",
                                                                    "tanh",
                                                                    "asinh",
                                                                    "acosh",
                                                                    "atanh",
                                                                    "erf",
                                                                    "erfc",
                                                                    "sigmoid",
                                                                    "silu",
                                                                    "gelu",
                                                                    "gelu_tanh",
                                                                    "hardsigmoid",
                                                                    "hardswish",
                                                                    "clamp",
                                                                    "leaky_relu",
                                                                    "softplus",
                                                                    "special",
                                                                    "add",
                                                                    "mul",
                                                                    "div",
                                                                    "div_trunc",
                                                                    "div_floor",
                                                                    "fmod",
                                                                    "remainder",
                                                                    "pow",
                                                                    "atan2",
                                                                    "copysign",
                                                                    "maximum",
                                                                    "minimum",
                                                                    "eq",
                                                                    "ne",
                                                                    "lt",
                                                                    "le",
                                                                    "bitwise_and",
                                                                    "bitwise_or",
                                                                    "bitwise_xor",
                                                                    "shift_left",
                                                                    "shift_right",
                                                                    "special_of_two",
                                                                    "threshold_backward",
                                                                    "sigmoid_backward",
                                                                    "tanh_backward",
                                                                    "silu_backward",
                                                                    "gelu_backward",
                                                                    "gelu_tanh_backward",
                                                                    "mul_add",
                                                                    "where",
                                                                    "constant",
                                                                    "row_sum",
                                                                    "row_max",
                                                                    "row_min"});
static_assert(kPointwiseOpNames.size() == kPointwiseOpCount);

}  // namespace

std::string_view name_of(PointwiseOp op) { return kPointwiseOpNames[static_cast<size_t>(op)]; }

std::optional<PointwiseOp> find_pointwise_op(std::string_view name) {
  const auto* found = std::ranges::find(kPointwiseOpNames, name);
  if (found == kPointwiseOpNames.end()) return std::nullopt;
  return static_cast<PointwiseOp>(found - kPointwiseOpNames.begin());
}

}  // namespace taper::detail
