#include "backends/cpu/kernels/matmul/packed_weight.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>

#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

constinit std::atomic<uint64_t> subnormal_panels{0};

// The panels are as even as whole vectors allow, so that the last one is not nearly empty.
int64_t even_panel_width(int64_t n, int64_t max_width) {
  const int64_t columns = std::max<int64_t>(n, 1);
  if (columns <= max_width) return round_up(columns, kernels().lanes);
  const int64_t panels = ceil_div(columns, max_width);
  return round_up(ceil_div(columns, panels), kernels().lanes);
}

// Flushes only the columns that have a value so much larger that the change is far below their rounding
// error.
void flush_subnormals(float* panel, int64_t k, int64_t width) {
  constexpr float kMinNormal = std::numeric_limits<float>::min();
  ++subnormal_panels;
  const Scratch<float> limits(width);
  std::fill_n(limits.data(), width, 0.0F);
  for (const float* row = panel; row < panel + k * width; row += width) {
    for (int64_t j = 0; j < width; ++j)
      limits[j] = std::abs(row[j]) > 0x1p30F * kMinNormal ? kMinNormal : limits[j];
  }
  for (float* row = panel; row < panel + k * width; row += width) {
    for (int64_t j = 0; j < width; ++j) row[j] = std::abs(row[j]) < limits[j] ? 0 : row[j];
  }
}

// Packs the panels of a weight on one thread. A transposition jumps about in both of its operands. So the
// packer works between two buffers that stay in cache, and main memory is read and written in order.
class WeightPacker {
 public:
  explicit WeightPacker(int64_t width) : width_(width), source_(kRows * width), block_(kRows * width) {}

  void pack_panel(Word* out, const StridedMatrix& b, int64_t k, int64_t columns) const {
    bool has_subnormals = false;
    for (int64_t row = 0; row < k; row += kRows) {
      const int64_t rows = std::min(kRows, k - row);
      pack_(block_.data(), width_, cached(b.from(row, 0), rows, columns), rows, columns);
      Word* const to = out + row * width_;
      if (b.format != NumberFormat::float32) {
        std::copy_n(block_.data(), rows * width_, to);
      } else if (kernels().copy_finding_subnormals(reinterpret_cast<float*>(to),
                                                   reinterpret_cast<float*>(block_.data()), rows * width_)) {
        has_subnormals = true;
      }
    }
    if (has_subnormals) flush_subnormals(reinterpret_cast<float*>(out), k, width_);
  }

 private:
  // The rows that pass through the buffers at a time. They fill an odd number of cache lines in each column.
  static constexpr int64_t kRows = 784;

  // Returns a copy of the block in `source_` if its columns are contiguous, and so must be transposed.
  StridedMatrix cached(const StridedMatrix& block, int64_t rows, int64_t columns) const {
    if (block.row_stride != 1) return block;
    for (int64_t j = 0; j < columns; ++j)
      std::copy_n(block.from(0, j).data, rows, source_.data() + j * kRows);
    return {source_.data(), 1, kRows, block.format};
  }

  // A plain panel has the same order of words for every format.
  PackRight* pack_ = kernels().default_micro_kernel(NumberFormat::float32)->right_packer.pack;
  int64_t width_;
  Scratch<Word> source_;
  Scratch<Word> block_;
};

}  // namespace

PanelLayout panel_layout(const MicroKernel& kernel, int64_t n) {
  if (kernel.is_paired) return weight_layout(kernel.right, n, /*balanced=*/true);
  return {kernel.right, even_panel_width(n, kernel.tile.columns), kernel.right_packer.header_words};
}

PanelLayout weight_layout(NumberFormat format, int64_t n, bool balanced) {
  if (balanced) return {format, kernels().max_panel_width, kBalancedPanelRows};
  return {format, panel_width(n)};
}

int64_t panel_width(int64_t n) { return even_panel_width(n, kernels().max_panel_width); }

PackedWeight pack_weight(const Context& context, Word* out, const StridedMatrix& b, int64_t k, int64_t n,
                         bool balanced) {
  const PackedWeight packed{out, weight_layout(b.format, n, balanced), k};
  const int64_t width = packed.layout.width;
  context.parallel_for(ceil_div(n, width), packed.panel_words(), [&](int64_t begin, int64_t end) {
    const WeightPacker packer(width);
    for (int64_t panel = begin; panel < end; ++panel) {
      const int64_t column = panel * width;
      Word* const start = out + panel * packed.panel_words();
      packer.pack_panel(start + packed.layout.header_words * width, b.from(0, column), k,
                        std::min(width, n - column));
      if (balanced) kernels().balance_panel(start, k);
    }
  });
  return packed;
}

uint64_t panels_with_subnormals() { return subnormal_panels; }

PackedWeight pack_for_kernel(const Context& context, Word* out, const MicroKernel& kernel,
                             const StridedMatrix& b, int64_t k, int64_t n) {
  const PackedWeight packed{out, panel_layout(kernel, n), k};
  const int64_t width = packed.layout.width;
  context.parallel_for(ceil_div(n, width), packed.panel_words(), [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const int64_t column = panel * width;
      kernel.right_packer.pack(out + panel * packed.panel_words(), width, b.from(0, column), k,
                               std::min(width, n - column));
    }
  });
  return packed;
}

}  // namespace taper::detail::cpu
