// Converts a strided run of elements from one dtype to another.
#pragma once

#include <taper/dtype.h>

#include <cstddef>
#include <cstdint>

namespace taper::detail::cpu {

// Elements that lie `stride` elements apart.
struct Run {
  std::byte* data;
  DType dtype;
  int64_t stride = 1;
};

// The two dtypes must be equal, or one must be a compute type: float32, float64, int64 or complex128. Having
// a loop for every pair of dtypes would make the library much larger.
void convert(Run to, Run from, int64_t count);

}  // namespace taper::detail::cpu
