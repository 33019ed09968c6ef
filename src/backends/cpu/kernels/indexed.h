// Moving elements between a dense array and the places that indices name.
#pragma once

#include <limits>

#include "backends/cpu/kernels/loop.h"
#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "base/context.h"

namespace taper::detail::cpu {

// The dimension that indices count along. The default suits offsets that are known to be good.
struct IndexedDimension {
  // Checks the index.
  int64_t offset(int64_t index) const {
    const int64_t place = index < 0 && from_end ? index + size : index;
    if (static_cast<uint64_t>(place) >= static_cast<uint64_t>(size)) refuse(index);
    return place * stride;
  }
  [[noreturn]] void refuse(int64_t index) const;

  int64_t dim = 0, size = std::numeric_limits<int64_t>::max(), stride = 1;
  bool from_end = false;  // Whether a negative index is taken.
};

// The elements base[i + along.offset(index[i])] for every i in `shape`. The index is int64.
struct Indexed {
  Shape shape;
  Operand base, index;
  IndexedDimension along;
};

void gather(const Context& context, const Operand& to, const Indexed& from);
// The writes to one place happen in row-major order. A `combine` other than identity merges the new value
// with the old one, and needs a compute type.
void scatter(const Context& context, const Indexed& to, const Operand& from, PointwiseOp combine);

}  // namespace taper::detail::cpu
