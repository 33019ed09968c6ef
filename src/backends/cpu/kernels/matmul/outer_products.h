// The product that gives a weight its gradient: both operands have the summed dimension outermost.
#pragma once

#include "backends/cpu/kernels/matmul/gemm.h"

namespace taper::detail::cpu {

// C[i, j] is the sum over k of A[k, i] * B[k, j]. C is contiguous.
struct OuterProducts {
  int64_t m, n, k;
  const float* a;
  int64_t lda;
  const float* b;
  int64_t ldb;
  float* c;
  // For a convolution: where each row of B starts, and the runs that make up its N values.
  const int64_t* row_offsets = nullptr;
  std::span<const Segment> segments = {};
};

void sum_outer_products(const Context& context, const OuterProducts& p);

}  // namespace taper::detail::cpu
