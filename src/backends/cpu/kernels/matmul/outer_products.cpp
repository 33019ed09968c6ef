// A block of A is transposed once and stays in L2, while panels of B are copied in and pass over it.
#include "backends/cpu/kernels/matmul/outer_products.h"

#include "base/machine.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kDepth = 256;

// Columns [column, column + columns) of some rows of B, as a panel.
void gather_panel(float* out, int64_t width, const OuterProducts& p, int64_t first, int64_t rows,
                  int64_t column, int64_t columns) {
  const Segment whole{0, p.n};
  int64_t filled = 0;
  for (const Segment& segment : p.segments.empty() ? std::span(&whole, 1) : p.segments) {
    const int64_t length = std::min(segment.length - column, columns - filled);
    if (length > 0) {
      kernels().gather_rows(out + filled, width,
                            p.b + segment.offset + column + (p.row_offsets ? 0 : first * p.ldb), p.ldb,
                            p.row_offsets ? p.row_offsets + first : nullptr, rows, length);
      filled += length;
    }
    column = std::max<int64_t>(column - segment.length, 0);
  }
}

struct Range {
  int64_t begin, end;
};

Range share(int64_t count, int64_t part, int64_t parts, int64_t granule) {
  const int64_t granules = ceil_div(count, granule);
  return {granules * part / parts * granule, std::min(count, granules * (part + 1) / parts * granule)};
}

void multiply_block(const OuterProducts& p, float* c, int64_t width, Range rows, Range columns, Range depth) {
  const Kernels& simd = kernels();
  const int64_t count = rows.end - rows.begin;
  const int64_t step = ceil_div(depth.end - depth.begin, ceil_div(depth.end - depth.begin, kDepth));
  const int64_t lda = round_up(step, 2 * kSplat) + kSplat;  // An odd number of cache lines.
  const Scratch<float> block(count * lda);
  const Scratch<float> panel(step * width);
  if (p.n % simd.lanes != 0) std::fill_n(panel.data(), step * width, 0.0F);
  for (int64_t k = depth.begin; k < depth.end; k += step) {
    const Segment run{0, std::min(step, depth.end - k)};
    simd.transpose(block.data(), lda, p.a + k * p.lda + rows.begin, p.lda, run.length, count);
    for (int64_t j = columns.begin; j < columns.end; j += width) {
      const int64_t length = std::min(width, columns.end - j);
      gather_panel(panel.data(), width, p, k, run.length, j, length);
      float* out = c + rows.begin * p.n + j;
      simd.multiply({.rows = count,
                     .columns = length,
                     .a = block.data(),
                     .lda = lda,
                     .segments = {&run, 1},
                     .b = panel.data(),
                     .ldb = width,
                     .c = out,
                     .ldc = p.n,
                     .partial = k > depth.begin ? out : nullptr,
                     .ldp = p.n});
    }
  }
}

}  // namespace

void sum_outer_products(const Context& context, const OuterProducts& p) {
  const int64_t width = panel_width(p.n);
  // A small result is summed in parts. Their number follows from the shape, so the threads' does not matter.
  const int64_t layers =
      p.m * p.n > (1 << 16) ? 1 : std::bit_floor<uint64_t>(std::clamp<int64_t>(p.k / (2 * kDepth), 1, 8));
  const int64_t most_rows =
      std::clamp<int64_t>(l2_cache_bytes() / 2 / (kDepth * int64_t{sizeof(float)}), 96, 384);
  int64_t down = ceil_div(p.m, most_rows);
  int64_t across = 1;
  // A cut across costs another transposition of A, and one down another, cheaper, copy of B.
  while (layers * down * across % context.threads() != 0 && layers * down * across < 4 * context.threads()) {
    const bool cuts_down = 3 * p.m / down > p.n / across;
    if (cuts_down ? p.m < 12 * (down + 1) : p.n < width * (across + 1)) break;
    ++(cuts_down ? down : across);
  }
  const int64_t size = p.m * p.n;
  const Scratch<float> partial((layers - 1) * size);
  const int64_t tasks = layers * down * across;
  context.parallel_for(tasks, size / 16 * p.k / tasks + 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t layer = task / (down * across);
      multiply_block(p, layer == 0 ? p.c : partial.data() + (layer - 1) * size, width,
                     share(p.m, task / across % down, down, 12), share(p.n, task % across, across, width),
                     share(p.k, layer, layers, 1));
    }
  });
  kernels().step(PointwiseOp::add)(
      {p.c, {StridedOperand(p.c), StridedOperand(partial.data(), size)}, size, kUnit, layers - 1, 0});
}

}  // namespace taper::detail::cpu
