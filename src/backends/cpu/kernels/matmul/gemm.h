// Matrix products over 32-bit words: floats, or several narrower numbers.
#pragma once

#include <span>

#include "backends/cpu/kernels/matmul/epilogue.h"
#include "base/context.h"

namespace taper::detail::cpu {

// The right-hand matrix, K by N: strided, or packed as [panels, K, width] with zeros past column N.
struct RightMatrix {
  static RightMatrix packed(const float* data, int64_t width) { return {data, 0, 0, width}; }

  const float* data;
  int64_t row_stride, column_stride;
  int64_t width = 0;  // Not 0 when packed, as widened words must be.
  Words words = Words::floats;
  const float* scales = nullptr;  // Unless it holds floats: one for each column of the epilogue, or null.
  const float* group_scales = nullptr;  // Of 4-bit values, packed as bfloat16s.
};

struct GemmShape {
  int64_t m, n, k;
  int64_t batch = 1;
  // For a convolution: where each row of A starts, and the runs that make up its K values.
  const int64_t* row_offsets = nullptr;
  std::span<const Segment> segments = {};
};

// Rows of A and of C are contiguous.
struct GemmOperands {
  const float* a;
  int64_t lda;
  RightMatrix b;
  float* c;
  int64_t ldc;
  const Epilogue* epilogue = nullptr;
  int64_t first_column = 0;  // Of C, among those of the epilogue.
};

// C = epilogue(A * B) for each item of the batch.
void gemm(const Context& context, const GemmShape& shape, FunctionRef<GemmOperands(int64_t)> operands);

// The panel width for N columns: a whole number of vectors, as even over the panels as can be.
int64_t panel_width(int64_t n);

// Writes `k` rows of `width` values: the first `columns` from strided `b`, then zeros.
void pack_panel(float* out, int64_t width, const RightMatrix& b, int64_t k, int64_t columns);

// Packs all of `b` for use as a weight. In a column that has ordinary numbers too, subnormal values become 0:
// they slow a multiplication a hundredfold on some CPUs, and add nothing to its sum. Other words than floats
// stay as they are.
void pack_weight(const Context& context, float* out, const RightMatrix& b, int64_t k, int64_t n);
// How many panels with subnormal values that has met in this process. While the count stands still, packing
// has changed no value, and whoever cares need not search the weights again.
uint64_t panels_with_subnormals();

}  // namespace taper::detail::cpu
