// The drivers that take any strides and types to the contiguous steps, block by block, on threads.
#pragma once

#include "base/context.h"
#include "cpu/loop.h"
#include "cpu/steps.h"

namespace taper::detail::cpu {

// operands[0] = step(operands[1], ...), computed in `compute`.
void map(const Context& context, Step step, const Constants& constants, DType compute, const Shape& shape,
         std::span<const Operand> operands);

// With conversion. The two must not overlap.
void copy(const Context& context, const Shape& shape, const Operand& to, const Operand& from);

// Moves dense[i] from or to base[i + offsets[i]], where `offsets` is int64 and counts elements.
void gather(const Context& context, const Shape& shape, const Operand& dense, const Operand& base,
            const Operand& offsets);
// In order, so that the last of several writes to one place wins. A `combine` other than identity
// merges the new value with the old one, and needs a compute type.
void scatter(const Shape& shape, const Operand& dense, const Operand& base, const Operand& offsets,
             Step combine);

}  // namespace taper::detail::cpu
