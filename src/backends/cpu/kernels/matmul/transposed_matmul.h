// Multiplies by the transpose of a packed weight, as the gradient of a frozen layer's input must. Each thread
// unpacks one panel of the transpose at a time into its cache, so the transpose never exists as a whole.
#pragma once

#include "backends/cpu/kernels/matmul/gemm.h"

namespace taper::detail::cpu {

// C = A * W, where A is `rows` by `outputs`, and W is the layer's weight of `outputs` by `inputs`.
struct TransposedMatmul {
  int64_t rows;
  int64_t outputs;
  int64_t inputs;
  // Of float32. It may be of bfloat16 if the weight is and has no scales, and this CPU has a kernel for that.
  LeftMatrix a;
  // As the layer itself reads it, with a column for each output. It may have any format, and be balanced.
  PackedWeight weight;
  const Int4Levels& levels;  // For an int4 weight.
};

void multiply_transposed(const Context& context, const TransposedMatmul& matmul, const ResultMatrix& result);

}  // namespace taper::detail::cpu
