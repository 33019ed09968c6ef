// A block of A is transposed once and stays in L2, while panels of B are copied in and pass over it.
#include "backends/cpu/kernels/matmul/outer_products.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/machine.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kBlockDepth = 256;
constexpr int64_t kSlabDepth = 1024;  // For the paired kernel.
// A result of up to this many values is too small for threads to share, so they share K.
constexpr int64_t kMaxSmallResult = 1 << 16;

// Returns one of `parts` even ranges of [0, count), cut at multiples of `granule`.
ItemRange part_of(int64_t count, int64_t part, int64_t parts, int64_t granule) {
  const int64_t granules = ceil_div(count, granule);
  return {granules * part / parts * granule, std::min(count, granules * (part + 1) / parts * granule)};
}

// Copies a block of B into a panel. Its columns may come from several segments.
void gather_panel(float* out, int64_t width, const OuterProducts& p, ItemRange rows, ItemRange columns) {
  const Segment whole{0, p.n};
  const float* const b = p.row_offsets ? p.b : p.b + rows.begin * p.ldb;
  const int64_t* const row_offsets = p.row_offsets ? p.row_offsets + rows.begin : nullptr;
  int64_t skipped = columns.begin;  // The columns to pass over, from the start of this segment.
  int64_t filled = 0;
  for (const Segment& segment : p.segments.empty() ? std::span(&whole, 1) : p.segments) {
    const int64_t length = std::min(segment.length - skipped, columns.size() - filled);
    if (length > 0) {
      kernels().gather_rows(out + filled, width, b + segment.offset + skipped, p.ldb, row_offsets,
                            rows.size(), length);
      filled += length;
    }
    skipped = std::max<int64_t>(skipped - segment.length, 0);
  }
}

// Writes a block of `c`, summed over a range of K.
void multiply_block(const OuterProducts& p, const MicroKernel& kernel, float* c, int64_t width,
                    ItemRange rows, ItemRange columns, ItemRange depth) {
  const Kernels& simd = kernels();
  const int64_t step = ceil_div(depth.size(), ceil_div(depth.size(), kBlockDepth));
  // Rows an odd number of cache lines apart spread over all the sets of the cache.
  const int64_t lda = round_up(step, 2 * kSplat) + kSplat;
  const Scratch<float> transposed(rows.size() * lda);
  const Scratch<float> panel(step * width);
  if (p.n % simd.lanes != 0) std::fill_n(panel.data(), step * width, 0.0F);
  for (int64_t k = depth.begin; k < depth.end; k += step) {
    const Segment segment{0, std::min(step, depth.end - k)};
    simd.transpose(transposed.data(), lda, p.a + k * p.lda + rows.begin, p.lda, segment.length, rows.size());
    for (int64_t j = columns.begin; j < columns.end; j += width) {
      const ItemRange panel_columns{j, std::min(j + width, columns.end)};
      gather_panel(panel.data(), width, p, {k, k + segment.length}, panel_columns);
      float* const out = c + rows.begin * p.n + j;
      kernel.multiply({.rows = rows.size(),
                       .columns = panel_columns.size(),
                       .a = as_words(transposed.data()),
                       .lda = lda,
                       .segments = {&segment, 1},
                       .b = as_words(panel.data()),
                       .ldb = width,
                       .c = out,
                       .ldc = p.n,
                       .partial = k > depth.begin ? out : nullptr,
                       .ldp = p.n});
    }
  }
}

// For the paired kernel, which packs both operands anyway. Each slab of K is an ordinary matmul, with a
// transposed copy of A.
void multiply_transposed_copy(const Context& context, const OuterProducts& p) {
  const int64_t step = ceil_div(p.k, ceil_div(p.k, kSlabDepth));
  const int64_t lda = round_up(step, 2 * kSplat) + kSplat;
  const Scratch<float> transposed(p.m * lda);
  for (int64_t k = 0; k < p.k; k += step) {
    const GemmShape shape{p.m, p.n, std::min(step, p.k - k)};
    context.parallel_for(ceil_div(p.m, kSplat), kSplat * shape.k, [&](int64_t begin, int64_t end) {
      // A few cache lines of each row at a time, so that the rows being written stay in the cache.
      const int64_t last = std::min(end * kSplat, p.m);
      for (int64_t i = begin * kSplat; i < last; i += 4 * kSplat)
        kernels().transpose(&transposed[i * lda], lda, p.a + k * p.lda + i, p.lda, shape.k,
                            std::min(4 * kSplat, last - i));
    });
    Epilogue epilogue;
    if (k > 0) epilogue.tile = {.residual = p.c, .residual_stride = p.n};
    const StridedMatrix b{as_words(p.b + k * p.ldb), p.ldb, 1};
    gemm(context, shape, GemmOperands{{as_words(transposed.data()), lda}, b, p.c, p.n, &epilogue});
  }
}

// Into how many parts each dimension is cut. A task takes one part of each.
struct Partition {
  int64_t tasks() const { return depth_parts * row_parts * column_parts; }

  int64_t depth_parts;
  int64_t row_parts;
  int64_t column_parts;
};

Partition choose_partition(const OuterProducts& p, int64_t threads, int64_t row_granule, int64_t width) {
  Partition parts{1, 1, 1};
  // A small result is summed in parts. Their number follows from the shape alone, so that the result does not
  // depend on the number of threads.
  if (p.m * p.n <= kMaxSmallResult) {
    const int64_t wanted = std::clamp<int64_t>(p.k / (2 * kBlockDepth), 1, 32);
    parts.depth_parts = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(wanted)));
  }
  // The transposed block of A takes half of L2.
  const int64_t fitting_rows = l2_cache_bytes() / 2 / (kBlockDepth * int64_t{sizeof(float)});
  parts.row_parts = ceil_div(p.m, std::clamp<int64_t>(fitting_rows, 96, 384));
  // More cuts even out the threads' shares. A cut of the columns costs another transposition of A, and a cut
  // of the rows costs another copy of B, which is cheaper.
  while (parts.tasks() % threads != 0 && parts.tasks() < 4 * threads) {
    if (3 * p.m / parts.row_parts > p.n / parts.column_parts) {
      if (p.m < row_granule * (parts.row_parts + 1)) break;
      ++parts.row_parts;
    } else {
      if (p.n < width * (parts.column_parts + 1)) break;
      ++parts.column_parts;
    }
  }
  return parts;
}

}  // namespace

void sum_outer_products(const Context& context, const OuterProducts& p) {
  const MicroKernel& kernel = *kernels().default_micro_kernel(NumberFormat::float32);
  // An image is left to the plain kernel. After a ReLU, it has too many zeros for the paired one.
  if (kernels().paired_micro_kernel() && p.segments.empty() && p.m * p.n > kMaxSmallResult &&
      repays_balancing_both({p.m, p.n, std::min(p.k, kSlabDepth)}))
    return multiply_transposed_copy(context, p);
  const int64_t width = panel_width(p.n);
  const int64_t row_granule = 2 * kernel.tile.rows;
  const Partition parts = choose_partition(p, context.threads(), row_granule, width);
  const int64_t size = p.m * p.n;
  // The first part of K is summed in C, and the others here.
  const Scratch<float> partial((parts.depth_parts - 1) * size);
  context.parallel_for(parts.tasks(), size / 16 * p.k / parts.tasks() + 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t depth_part = task / (parts.row_parts * parts.column_parts);
      const int64_t row_part = task / parts.column_parts % parts.row_parts;
      const int64_t column_part = task % parts.column_parts;
      float* const c = depth_part == 0 ? p.c : partial.data() + (depth_part - 1) * size;
      const ItemRange rows = part_of(p.m, row_part, parts.row_parts, row_granule);
      const ItemRange columns = part_of(p.n, column_part, parts.column_parts, width);
      const ItemRange depth = part_of(p.k, depth_part, parts.depth_parts, 1);

      multiply_block(p, kernel, c, width, rows, columns, depth);
    }
  });
  // With an output stride of 0, each row of `partial` is added to C in turn.
  const PointwiseFunction add = kernels().float_pointwise(PointwiseOp::add);
  add({p.c,
       {StridedOperand(p.c), StridedOperand(partial.data(), size)},
       size,
       kUnit,
       parts.depth_parts - 1,
       0});
}

}  // namespace taper::detail::cpu
