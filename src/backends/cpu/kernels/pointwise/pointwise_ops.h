// The CPU's inner loops for the pointwise operations: one function for each operation and compute type.
#pragma once

#include <taper/dtype.h>

#include <array>
#include <cstdint>

#include "core/fused/pointwise_op.h"

namespace taper::detail::cpu {

// A value that is the same along a row is stored this many times, so that a loop can load it as a whole
// vector. No vector has more lanes.
inline constexpr int64_t kSplat = 16;

// A matrix whose rows are contiguous and lie `stride` elements apart. If it is not `wide`, each row has a
// single value, which is stored kSplat times.
struct StridedOperand {
  StridedOperand() = default;
  StridedOperand(const void* data, int64_t stride = 0, bool wide = true)
      : data(data), stride(stride), wide(wide) {}
  const void* data;
  int64_t stride;
  bool wide;
};

// A loop writes `rows` rows of `count` elements, which lie `stride` elements apart in `out`. `out` may be one
// of the inputs.
struct PointwiseArgs {
  void* out;
  std::array<StridedOperand, 3> in;
  int64_t count;
  PointwiseConstants constants = kUnit;
  int64_t rows = 1;
  int64_t stride = 0;
};

using PointwiseFunction = void (*)(const PointwiseArgs&);

// Returns null if the operation has no meaning for the type, as a bitwise one has none for floats.
PointwiseFunction pointwise_function(PointwiseOp op, DType compute);

}  // namespace taper::detail::cpu
