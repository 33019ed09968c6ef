// The matmul that gives a weight its gradient. Both operands have the summed dimension outermost, so the
// result is a sum of outer products of their rows.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/inner_loops/micro_kernel.h"
#include "base/context.h"

namespace taper::detail::cpu {

// C[i, j] is the sum over k of A[k, i] * B[k, j]. C is contiguous.
struct OuterProducts {
  int64_t m;
  int64_t n;
  int64_t k;
  const float* a;
  int64_t lda;
  const float* b;
  int64_t ldb;
  float* c;
  // A convolution reads B out of an image. These say where each row of B starts, and which segments make up
  // its N values.
  const int64_t* row_offsets = nullptr;
  std::span<const Segment> segments = {};
};

void sum_outer_products(const Context& context, const OuterProducts& p);

}  // namespace taper::detail::cpu
