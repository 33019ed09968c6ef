// The driver of the group matmul. It rounds the input once, and shares blocks of rows and panels among
// threads. A row's result depends neither on the other rows nor on the number of threads.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/matmul/epilogue.h"
#include "backends/cpu/kernels/matmul/packed_weight.h"

namespace taper::detail::cpu {

// A is a contiguous matrix of `m` by `k` floats, where `k` is a multiple of kInt4Group.
struct GroupMatmul {
  int64_t m;
  int64_t n;
  int64_t k;
  const float* a;
  const float* factors;  // Null, or a factor for each column of A, which comes before the rounding.
  PackedWeight b;        // Of int4 or int8.
  const Int4Levels* levels;
};

void multiply_groups(const Context& context, const GroupMatmul& matmul, const ResultMatrix& result);

}  // namespace taper::detail::cpu
