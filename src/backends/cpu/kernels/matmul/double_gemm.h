// Matrix products in float64.
#pragma once

#include "base/context.h"

namespace taper::detail::cpu {

struct DoubleMatrix {
  const double* data;
  int64_t row_stride, column_stride;
};

// C is contiguous. The bias has one value for each column, or is null.
struct DoubleOperands {
  DoubleMatrix a, b;
  double* c;
  const double* bias = nullptr;
};

// C = A * B + bias for each item of the batch, where A is m by k and B is k by n.
void gemm(const Context& context, int64_t m, int64_t n, int64_t k, int64_t batch,
          FunctionRef<DoubleOperands(int64_t)> operands);

}  // namespace taper::detail::cpu
