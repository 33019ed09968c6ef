// Moving a strided run of elements from one type to another.
#pragma once

#include <taper/dtype.h>

#include <cstddef>
#include <cstdint>

namespace taper::detail::cpu {

// The stride counts elements.
struct Run {
  std::byte* data;
  DType dtype;
  int64_t stride = 1;
};

// The types are equal, or one of them is a compute type.
void convert(Run to, Run from, int64_t count);

}  // namespace taper::detail::cpu
