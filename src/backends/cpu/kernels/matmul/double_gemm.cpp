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

// Packs `depth` rows and `columns` columns as one panel, whose rows are padded with zeros to `width`.
void pack_panel(double* __restrict out, int64_t width, const DoubleMatrix& b, int64_t depth,
                int64_t columns) {
  for (int64_t row = 0; row < depth; ++row, out += width) {
    const double* from = b.data + row * b.row_stride;
    for (int64_t j = 0; j < columns; ++j) out[j] = from[j * b.column_stride];
    std::fill(out + columns, out + width, 0.0);
  }
}

// Packs them as panels for the plain tile. The rows of each are padded to whole vectors.
void pack_block(double* out, DoubleMatrix b, int64_t depth, int64_t columns) {
  const int64_t width = kernels().double_tile.columns;
  for (int64_t column = 0; column < columns;
       column += width, out += depth * width, b.data += width * b.column_stride) {
    const int64_t count = std::min(width, columns - column);
    pack_panel(out, round_up(count, kernels().lanes / 2), b, depth, count);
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

// The same with the paired kernel, for one thread. Each slab of K is a matmul of its own, whose operands are
// balanced over that slab.
class PairedBlocks {
 public:
  static constexpr int64_t kMaxRows = 200;

  PairedBlocks(int64_t n, int64_t k)
      : n_(n),
        k_(k),
        slab_(round_up(ceil_div(k, ceil_div(k, kMaxSlab)), kPairedChunk)),
        chunk_stride_((kMaxRows + loops_.tile_rows) * kPairedChunk),
        packed_rows_(slab_ / kPairedChunk * chunk_stride_),
        headers_(kMaxRows + loops_.tile_rows),
        gathered_(slab_),
        plain_(slab_ * width_),
        balanced_((kBalancedPanelRows + slab_) * width_) {}

  void multiply(const DoubleOperands& operands, ItemRange rows, ItemRange columns) const {
    for (int64_t first_k = 0; first_k < k_; first_k += slab_) {
      const ItemRange depth{first_k, std::min(first_k + slab_, k_)};
      pack_rows(operands.a, rows, depth);
      for (int64_t column = columns.begin; column < columns.end; column += width_)
        multiply_panel(operands, rows, {column, std::min(column + width_, columns.end)}, depth);
    }
  }

 private:
  static constexpr int64_t kMaxSlab = 288;

  void pack_rows(const DoubleMatrix& a, ItemRange rows, ItemRange depth) const {
    // The last tile may read rows past the end, which repeat the last one.
    for (int64_t i = 0; i < rows.size() + loops_.tile_rows - 1; ++i) {
      const double* row =
          a.data + std::min(rows.begin + i, rows.end - 1) * a.row_stride + depth.begin * a.column_stride;
      if (a.column_stride != 1) {
        for (int64_t k = 0; k < depth.size(); ++k) gathered_[k] = row[k * a.column_stride];
        row = gathered_.data();
      }
      headers_[i] = loops_.balance_row(&packed_rows_[i * kPairedChunk], chunk_stride_, row, depth.size());
    }
  }

  void multiply_panel(const DoubleOperands& operands, ItemRange rows, ItemRange columns,
                      ItemRange depth) const {
    DoubleMatrix b = operands.b;
    b.data += depth.begin * b.row_stride + columns.begin * b.column_stride;
    pack_panel(&balanced_[kBalancedPanelRows * width_], width_, b, depth.size(), columns.size());
    loops_.balance_panel(balanced_.data(), depth.size());
    const auto pairs = [&](int64_t i) {
      return headers_[i].large_values >= balanced_[kLargeValuesNeeded * width_];
    };
    bool has_plain_panel = false;
    for (int64_t i = 0, count = 0; i < rows.size(); i += count) {
      const int64_t most = std::min(loops_.tile_rows, rows.size() - i);
      for (count = 1; count < most && pairs(i + count) == pairs(i);) ++count;
      double* const c = operands.c + (rows.begin + i) * n_ + columns.begin;
      const double* const bias = operands.bias ? operands.bias + columns.begin : nullptr;
      const double* const start = depth.begin > 0 ? c : bias;
      const int64_t start_stride = depth.begin > 0 ? n_ : 0;
      if (pairs(i)) {
        loops_.multiply({count, columns.size(), depth.size(), &packed_rows_[i * kPairedChunk], chunk_stride_,
                         &headers_[i], balanced_.data(), start, start_stride, c, n_});
        continue;
      }
      if (!std::exchange(has_plain_panel, true)) pack_block(plain_.data(), b, depth.size(), columns.size());
      const DoubleMatrix& a = operands.a;
      kernels().multiply_doubles({count, columns.size(), depth.size(),
                                  a.data + (rows.begin + i) * a.row_stride + depth.begin * a.column_stride,
                                  a.row_stride, a.column_stride, plain_.data(), start, start_stride, c, n_});
    }
  }

  const PairedDoubleLoops& loops_ = kernels().paired_doubles;
  const int64_t width_ = kernels().double_tile.columns;
  int64_t n_;
  int64_t k_;
  int64_t slab_;
  int64_t chunk_stride_;
  Scratch<double> packed_rows_;
  Scratch<BalancedRow<double>> headers_;
  Scratch<double> gathered_;
  Scratch<double> plain_;
  Scratch<double> balanced_;
};

void gemm_paired(const Context& context, int64_t m, int64_t n, int64_t k, int64_t batch,
                 FunctionRef<DoubleOperands(int64_t)> operands) {
  // The unit of work is one panel of one block of rows.
  const int64_t width = kernels().double_tile.columns;
  const int64_t panels = ceil_div(n, width);
  const int64_t blocks = ceil_div(m, PairedBlocks::kMaxRows);
  const int64_t count = batch * blocks * panels;
  // Each range packs its rows anew, so the ranges are few.
  const int64_t panels_in_range = std::max<int64_t>(8, panels / 4);
  const int64_t ranges = std::min(count, round_up(ceil_div(count, panels_in_range), context.threads()));
  context.parallel_for(
      ranges, count / ranges * (m / blocks) * (k / 8) * width, [&](int64_t begin, int64_t end) {
        const PairedBlocks worker(n, k);
        for (int64_t unit = count * begin / ranges, last = count * end / ranges; unit < last;) {
          const int64_t first = unit % panels;
          const int64_t taken = std::min(panels - first, last - unit);
          const int64_t block = unit / panels % blocks;
          worker.multiply(operands(unit / panels / blocks), {m * block / blocks, m * (block + 1) / blocks},
                          {first * width, std::min((first + taken) * width, n)});
          unit += taken;
        }
      });
}

}  // namespace

void gemm(const Context& context, int64_t m, int64_t n, int64_t k, int64_t batch,
          FunctionRef<DoubleOperands(int64_t)> operands) {
  if (kernels().paired_doubles.multiply && batch > 0 && m >= 128 && n >= 128 && k >= 128)
    return gemm_paired(context, m, n, k, batch, operands);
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
