// A packed block of B stays in L2 while tiles of A, which is read where it lies, pass over it.
#include "backends/cpu/kernels/matmul/double_gemm.h"

#include "backends/cpu/kernels/kernels.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kBlockColumns = 128, kBlockDepth = 256;

// Rows [first, last) of C, in `columns` columns from `column` on.
void multiply_block(const DoubleOperands& g, int64_t n, int64_t k, int64_t first, int64_t last,
                    int64_t column, int64_t columns) {
  const Kernels& simd = kernels();
  const int64_t width = simd.double_panel_width;
  const Scratch<double> packed(std::min(k, kBlockDepth) * round_up(columns, width));
  for (int64_t done = 0; done < std::max<int64_t>(k, 1); done += kBlockDepth) {
    const int64_t depth = std::min(kBlockDepth, k - done);
    double* to = packed.data();
    for (int64_t j = 0; j < columns; j += width) {
      const int64_t count = std::min(width, columns - j);
      const int64_t padded = round_up(count, simd.lanes / 2);
      for (int64_t i = done; i < done + depth; ++i, to += padded) {
        const double* from = g.b.data + i * g.b.row_stride + (column + j) * g.b.column_stride;
        for (int64_t x = 0; x < count; ++x) to[x] = from[x * g.b.column_stride];
        std::fill(to + count, to + padded, 0.0);
      }
    }
    for (int64_t row = first; row < last; row += DoubleTile::kRows) {
      for (int64_t j = 0; j < columns; j += width) {
        double* const c = g.c + row * n + column + j;
        const double* const bias = g.bias ? g.bias + column + j : nullptr;
        simd.multiply_doubles({.rows = std::min<int64_t>(DoubleTile::kRows, last - row),
                               .columns = std::min(width, columns - j),
                               .depth = depth,
                               .a = g.a.data + row * g.a.row_stride + done * g.a.column_stride,
                               .a_row_stride = g.a.row_stride,
                               .a_column_stride = g.a.column_stride,
                               .b = packed.data() + j * depth,
                               .start = done > 0 ? c : bias,
                               .start_stride = done > 0 ? n : 0,
                               .c = c,
                               .ldc = n});
      }
    }
  }
}

}  // namespace

void gemm(const Context& context, int64_t m, int64_t n, int64_t k, int64_t batch,
          FunctionRef<DoubleOperands(int64_t)> operands) {
  // The unit of work is one row of one block of columns. Each piece packs B anew, so none is short.
  const int64_t blocks = ceil_div(n, kBlockColumns);
  const auto run = [&](int64_t unit, int64_t end) {
    while (unit < end) {
      const int64_t row = unit % m;
      const int64_t rows = std::min(m - row, end - unit);
      const int64_t column = unit / m % blocks * kBlockColumns;
      multiply_block(operands(unit / m / blocks), n, k, row, row + rows, column,
                     std::min(kBlockColumns, n - column));
      unit += rows;
    }
  };
  context.parallel_for(batch * blocks * m, (k / 8 + 1) * std::min(n, kBlockColumns), run,
                       std::clamp<int64_t>(m, 1, 11 * DoubleTile::kRows));
}

}  // namespace taper::detail::cpu
