// Gather and scatter: moving elements between a dense array and the positions that indices name.
#pragma once

#include <limits>

#include "backends/cpu/kernels/loop.h"
#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "base/context.h"

namespace taper::detail::cpu {

// The dimension along which the indices count. The default takes them as offsets that are known to be in
// range.
struct IndexedDimension {
  // Returns the offset of an index, and throws an Error if the index is out of range.
  int64_t offset(int64_t index) const {
    const int64_t position = index < 0 && from_end ? index + size : index;
    if (static_cast<uint64_t>(position) >= static_cast<uint64_t>(size)) fail_out_of_range(index);
    return position * stride;
  }
  [[noreturn]] void fail_out_of_range(int64_t index) const;

  int64_t dim = 0;  // Only for the error message.
  int64_t size = std::numeric_limits<int64_t>::max();
  int64_t stride = 1;
  bool from_end = false;  // Whether a negative index counts from the end. Otherwise it is out of range.
};

// The elements base[i + along.offset(index[i])] for every i in `shape`. The index is int64.
struct Indexed {
  Shape shape;
  Operand base;
  Operand index;
  IndexedDimension along;
};

// Copies the indexed elements to `to`, which has their shape.
void gather(const Context& context, const Operand& to, const Indexed& from);

// Writes `from` to the indexed elements. The writes to one element happen in row-major order. A `combine`
// other than identity merges the new value with the old one, and needs the arrays to have a compute type.
void scatter(const Context& context, const Indexed& to, const Operand& from, PointwiseOp combine);

}  // namespace taper::detail::cpu
