// Single pointwise operations and copies over tensors with any strides and dtypes, on threads.
#pragma once

#include "backends/cpu/kernels/loop.h"
#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "base/context.h"

namespace taper::detail::cpu {

// Computes operands[0] = op(operands[1], ...) in the type `compute`.
void map(const Context& context, PointwiseOp op, const PointwiseConstants& constants, DType compute,
         const Shape& shape, std::span<const Operand> operands);

// Copies the elements, and converts them if the dtypes differ. The two operands must not overlap.
void copy(const Context& context, const Shape& shape, const Operand& to, const Operand& from);

}  // namespace taper::detail::cpu
