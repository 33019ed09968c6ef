// A packed block of B stays in L2 while tiles of A, which is read where it lies, pass over it.
#include "backends/cpu/kernels/matmul/double_gemm.h"

#include <algorithm>

#include "backends/cpu/kernels/kernels.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

// A block of B takes 256 KB.
constexpr int64_t kBlockColumns = 128;
constexpr int64_t kBlockDepth = 256;

// Packs `depth` rows and `columns` columns as panels. The rows of each are padded to whole vectors.
void pack_block(double* out, const DoubleMatrix& b, int64_t depth, int64_t columns) {
  const int64_t width = kernels().double_tile.columns;
  const int64_t lanes = kernels().lanes / 2;
  for (int64_t column = 0; column < columns; column += width) {
    const int64_t count = std::min(width, columns - column);
    const int64_t padded = round_up(count, lanes);
    for (int64_t row = 0; row < depth; ++row, out += padded) {
      const double* from = b.data + row * b.row_stride + column * b.column_stride;
      for (int64_t j = 0; j < count; ++j) out[j] = from[j * b.column_stride];
      std::fill(out + count, out + padded, 0.0);
    }
  }
}

// Computes rows [first_row, end_row) of C, in `columns` columns from `column` on.
void multiply_block(const DoubleOperands& operands, int64_t n, int64_t k, int64_t first_row, int64_t end_row,
                    int64_t column, int64_t columns) {
  const Kernels& simd = kernels();
  const TileShape tile = simd.double_tile;
  const DoubleMatrix& a = operands.a;
  const Scratch<double> packed(std::min(k, kBlockDepth) * round_up(columns, tile.columns));
  // With a K of 0 the loop still runs once, to write the bias.
  for (int64_t first_k = 0; first_k < std::max<int64_t>(k, 1); first_k += kBlockDepth) {
    const int64_t depth = std::min(kBlockDepth, k - first_k);
    DoubleMatrix b = operands.b;
    b.data += first_k * b.row_stride + column * b.column_stride;
    pack_block(packed.data(), b, depth, columns);
    for (int64_t row = first_row; row < end_row; row += tile.rows) {
      for (int64_t j = 0; j < columns; j += tile.columns) {
        double* const c = operands.c + row * n + column + j;
        const double* const bias = operands.bias ? operands.bias + column + j : nullptr;
        simd.multiply_doubles({.rows = std::min(tile.rows, end_row - row),
                               .columns = std::min(tile.columns, columns - j),
                               .depth = depth,
                               .a = a.data + row * a.row_stride + first_k * a.column_stride,
                               .a_row_stride = a.row_stride,
                               .a_column_stride = a.column_stride,
                               .b = packed.data() + j * depth,
                               .start = first_k > 0 ? c : bias,
                               .start_stride = first_k > 0 ? n : 0,
                               .c = c,
                               .ldc = n});
      }
    }
  }
}

}  // namespace

void gemm(const Context& context, int64_t m, int64_t n, int64_t k, int64_t batch,
          FunctionRef<DoubleOperands(int64_t)> operands) {
  // The unit of work is some rows of one block of columns. Each range packs B anew, so a unit should have
  // enough tiles to repay that.
  constexpr int64_t kMinTilesInUnit = 11;
  const int64_t column_blocks = ceil_div(n, kBlockColumns);
  const int64_t row_blocks = std::max<int64_t>(1, m / (kMinTilesInUnit * kernels().double_tile.rows));
  const auto run = [&](int64_t unit, int64_t end) {
    while (unit < end) {
      const int64_t first = unit % row_blocks;
      const int64_t count = std::min(row_blocks - first, end - unit);
      const int64_t column = unit / row_blocks % column_blocks * kBlockColumns;
      multiply_block(operands(unit / row_blocks / column_blocks), n, k, m * first / row_blocks,
                     m * (first + count) / row_blocks, column, std::min(kBlockColumns, n - column));
      unit += count;
    }
  };
  const int64_t cost = m / row_blocks * (k / 8 + 1) * std::min(n, kBlockColumns);
  context.parallel_for(batch * column_blocks * row_blocks, cost, run);
}

}  // namespace taper::detail::cpu
