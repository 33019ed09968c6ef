// The drivers that take any strides and types to the contiguous steps, block by block, on threads.
#pragma once

#include "backends/cpu/kernels/loop.h"
#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "base/context.h"

namespace taper::detail::cpu {

// operands[0] = step(operands[1], ...), computed in `compute`.
void map(const Context& context, PointwiseOp step, const Constants& constants, DType compute,
         const Shape& shape, std::span<const Operand> operands);

// With conversion. The two must not overlap.
void copy(const Context& context, const Shape& shape, const Operand& to, const Operand& from);

}  // namespace taper::detail::cpu
