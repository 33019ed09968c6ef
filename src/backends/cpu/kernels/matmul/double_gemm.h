// Matrix multiplication in float64. It has one tile and no epilogue, and so needs none of gemm.h's choices.
#pragma once

#include <cstdint>

#include "base/context.h"

namespace taper::detail::cpu {

struct DoubleMatrix {
  const double* data;
  int64_t row_stride;
  int64_t column_stride;
};

struct DoubleOperands {
  DoubleMatrix a;
  DoubleMatrix b;
  double* c;                     // Contiguous.
  const double* bias = nullptr;  // Null, or one value for each column.
};

// C = A * B + bias for each item of the batch, where A is m by k and B is k by n.
void gemm(const Context& context, int64_t m, int64_t n, int64_t k, int64_t batch,
          FunctionRef<DoubleOperands(int64_t)> operands);

}  // namespace taper::detail::cpu
