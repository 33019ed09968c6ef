#include "backends/cpu/kernels/matmul/unpaired.h"

#include <algorithm>
#include <cmath>

namespace taper::detail::cpu {

void BalancedPanel::scale_back(float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows,
                               int64_t columns) const {
  const StridedOperand scales(data + kColumnScales * width);
  kernels().float_pointwise(PointwiseOp::mul)(
      {out, {StridedOperand(in, ldi), scales}, columns, kUnit, rows, ldo});
}

void for_paired_runs(std::span<const BalancedRow<float>> rows, const BalancedPanel& panel,
                     FunctionRef<void(ItemRange)> run) {
  constexpr int64_t kMaxGap = 2;
  ItemRange open{0, 0};
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    if (!panel.pairs_with(rows[row])) continue;
    if (open.size() == 0 || row - open.end > kMaxGap) {
      if (open.size() > 0) run(open);
      open.begin = row;
    }
    open.end = row + 1;
  }
  if (open.size() > 0) run(open);
}

void multiply_unpaired(const UnpairedWork& work, const BalancedPanel& panel,
                       std::span<const BalancedRow<float>> headers) {
  const Scratch<int64_t> chosen(work.rows.size());
  const Scratch<int64_t> offsets(work.rows.size());
  int64_t count = 0;
  for (int64_t i = 0; i < work.rows.size(); ++i) {
    if (!headers.empty() && panel.pairs_with(headers[i])) continue;
    const int64_t row = work.rows.begin + i;
    chosen[count] = i;
    offsets[count] = work.shape.row_offsets ? work.shape.row_offsets[row] : row * work.a.stride;
    ++count;
  }
  if (count == 0) return;

  const int64_t width = panel.width;
  const MicroKernel& kernel = *kernels().default_micro_kernel(NumberFormat::float32);
  const Scratch<float> plain(work.blocks.length(0) * width);
  const Scratch<float> sums(count * width);
  for (int64_t block = 0; block < work.blocks.count(); ++block) {
    const int64_t length = work.blocks.length(block);
    const float* const balanced = panel.values() + work.blocks.first_k(block) * width;
    panel.scale_back(plain.data(), width, balanced, width, length, width);
    kernel.multiply({.rows = count,
                     .columns = work.columns,
                     .a = work.a.data,
                     .lda = 0,
                     .row_offsets = offsets.data(),
                     .segments = work.blocks.segments(block),
                     .b = as_words(plain.data()),
                     .ldb = width,
                     .c = sums.data(),
                     .ldc = width,
                     .partial = block > 0 ? sums.data() : nullptr,
                     .ldp = width,
                     // The next block, or the next panel, follows this one.
                     .prefetch = std::span(as_words(balanced + length * width), length * width)});
  }
  for (int64_t i = 0; i < count; ++i)
    std::copy_n(sums.data() + i * width, work.columns, work.sums + chosen[i] * work.sums_stride);
}

bool can_meet_balanced_values(const GemmShape& shape, const Strip& strip) {
  const int64_t offset = shape.segments.empty() ? 0 : shape.segments[0].offset;
  for (int64_t row = 0; row < strip.rows; ++row) {
    // A finite sum of squares means a length below 2^64, and a balanced column's length is far below that.
    const auto* values = reinterpret_cast<const float*>(strip.row_of_a(row) + offset);
    float squares = 0;
    kernels().dot_products(&squares, 1, values, values, 0, shape.k);
    if (!std::isfinite(squares)) return false;
  }
  return true;
}

}  // namespace taper::detail::cpu
