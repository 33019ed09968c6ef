// Blocking and threading of matrix products. A block of B stays in L2 while tiles of A pass over it,
// and the next block is prefetched meanwhile, so weights stream from memory at no extra cost.
#include "backends/cpu/kernels/matmul/gemm.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/machine.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

// Rows that share one pass over B.
constexpr int64_t kMaxBlockRows = 264;
// Up to this many rows, packing B costs more than it saves.
constexpr int64_t kFewRows = 3;
// And up to this many, so does widening it into a buffer.
constexpr int64_t kFewNarrowRows = 6;

// K cut into blocks, each a list of segments.
struct Depth {
  // Blocks are equal multiples of `granule`, and about as long as `limit` at most.
  Depth(const GemmShape& shape, int64_t limit, int64_t granule)
      : count(std::max<int64_t>(1, ceil_div(shape.k, limit))),
        segments(std::ssize(shape.segments) + count),
        first_k(count + 1),
        first_segment(count + 1) {
    const int64_t target = round_up(ceil_div(shape.k, count), granule);
    const Segment whole{0, shape.k};
    int64_t k = first_k[0] = first_segment[0] = count = 0;
    int64_t written = 0;
    const auto end_block = [&] {
      first_k[++count] = k;
      first_segment[count] = written;
    };
    for (Segment rest : shape.segments.empty() ? std::span(&whole, 1) : shape.segments) {
      while (rest.length > 0) {
        const int64_t length = std::min(rest.length, first_k[count] + target - k);
        segments[written++] = {rest.offset, length};
        rest = {rest.offset + length, rest.length - length};
        k += length;
        if (k - first_k[count] == target && k < shape.k) end_block();
      }
    }
    end_block();
  }

  int64_t blocks() const { return count; }
  int64_t length(int64_t block) const { return first_k[block + 1] - first_k[block]; }

  int64_t count;
  Scratch<Segment> segments;
  Scratch<int64_t> first_k, first_segment;
};

// Some rows of one panel of C.
struct Task {
  int64_t row, rows, column, columns;
  int64_t next_column;  // Of the panel that this thread takes next, or -1.
};

IntegerTail integers_at(IntegerTail t, int64_t row, int64_t column) {
  t.column_sums += column;
  if (t.by_row) {
    t.scales += row;
    t.zeros += row;
  }
  if (t.residual) t.residual += row * t.ldr + column;
  if (t.out) t.out += row * t.ldo + column;
  return t;
}

// Where there is more to do than a tile does itself, sums wait for it in a compact buffer. Rows of C
// are often a multiple of 4 KB apart, and so would push each other out of L1.
void multiply_panel(const GemmShape& shape, const GemmOperands& g, const Depth& depth, int64_t width,
                    const Task& task) {
  const Kernels& simd = kernels();
  const Epilogue epilogue = g.epilogue ? g.epilogue->at(task.row, g.first_column + task.column) : Epilogue();
  const bool widens = is_widened(g.b.words);
  const bool packed = g.b.width != 0 && !widens;
  const bool in_registers = widens && shape.m <= kFewNarrowRows && shape.segments.empty();
  const bool few = !packed && g.b.words == Words::floats && shape.m <= kFewRows && shape.segments.empty();
  const bool in_place = few && g.b.column_stride == 1 && task.columns % simd.lanes == 0;
  const bool by_dots = few && g.b.row_stride == 1;
  const bool at_once = by_dots || in_registers;
  const Scratch<float> panel(packed || in_place || at_once ? 0 : depth.length(0) * width);
  const int64_t lds = in_registers ? width : round_up(task.columns, simd.lanes);
  const Scratch<float> sums(epilogue.rest || depth.blocks() > 1 || at_once ? task.rows * lds : 0);
  float* const c = g.c + task.row * g.ldc + task.column;

  Strip strip{.rows = task.rows,
              .columns = task.columns,
              .a = g.a + task.row * g.lda,
              .lda = g.lda,
              .row_offsets = shape.row_offsets ? shape.row_offsets + task.row : nullptr,
              .segments = {},
              .b = panel.data(),
              .ldb = in_place ? g.b.row_stride : width,
              .panel_stride = shape.k * width,
              .c = sums.data(),
              .ldc = lds,
              .ldp = lds,
              .scales = g.b.scales ? g.b.scales + g.first_column + task.column : nullptr};
  if (epilogue.integers)
    strip.integers = integers_at(*epilogue.integers, task.row, g.first_column + task.column);
  uint8_t* const bytes = epilogue.rest ? std::exchange(strip.integers.out, nullptr) : nullptr;
  const auto narrow_panel = [&] {
    const float* groups =
        g.b.group_scales ? g.b.group_scales + task.column * ceil_div(shape.k, 2 * kInt4Group) : nullptr;
    return NarrowPanel{g.b.words,    g.b.data + task.column * (shape.k / values_in_word(g.b.words)),
                       width,        task.columns,
                       strip.scales, groups};
  };
  const auto kernel = g.b.words == Words::byte_quads       ? simd.multiply_quads
                      : g.b.words == Words::bfloat16_pairs ? simd.multiply_pairs
                                                           : simd.multiply;
  const auto multiply = [&](bool is_last) {
    strip.has_more = !is_last;
    if (is_last) strip.tail = epilogue.tail;
    if (is_last && !epilogue.rest) {
      strip.c = c;
      strip.ldc = g.ldc;
    }
    kernel(strip);
    strip.partial = sums.data();
  };
  if (at_once) {
    if (in_registers) simd.multiply_narrow(sums.data(), strip.a, g.lda, task.rows, narrow_panel(), shape.k);
    for (int64_t i = 0; by_dots && i < task.rows; ++i) {
      simd.dots(sums.data() + i * lds, task.columns, strip.a + i * g.lda,
                g.b.data + task.column * g.b.column_stride, g.b.column_stride, shape.k);
    }
    strip.partial = sums.data();
    multiply(true);
  }
  for (int64_t block = 0; !at_once && block < depth.blocks(); ++block) {
    const int64_t k = depth.first_k[block];
    const bool is_last = block + 1 == depth.blocks();
    strip.segments = {depth.segments.data() + depth.first_segment[block],
                      depth.segments.data() + depth.first_segment[block + 1]};
    if (packed) {
      strip.b = g.b.data + task.column * shape.k + k * width;
      strip.upcoming = {};
      if (!is_last)
        strip.upcoming = std::span(strip.b + depth.length(block) * width, depth.length(block + 1) * width);
      else if (task.next_column >= 0)
        strip.upcoming = std::span(g.b.data + task.next_column * shape.k, depth.length(0) * width);
    } else if (widens) {
      simd.widen(panel.data(), narrow_panel(), k, depth.length(block));
    } else {
      RightMatrix part = g.b;
      part.data += k * part.row_stride + task.column * part.column_stride;
      if (in_place)
        strip.b = part.data;
      else
        pack_panel(panel.data(), width, part, depth.length(block), task.columns);
    }
    multiply(is_last);
  }
  if (!epilogue.rest) return;
  epilogue.finish(bytes ? sums.data() : c, bytes ? lds : g.ldc, sums.data(), lds, task.rows, task.columns);
  if (bytes)
    simd.quantize(bytes, strip.integers.ldo, sums.data(), lds, task.rows, task.columns,
                  strip.integers.quantizer);
}

constinit std::atomic<uint64_t> subnormal_panels{0};

// Only in the columns that are so much longer that the change is far below their rounding error.
void flush_subnormals(float* panel, int64_t k, int64_t width) {
  constexpr float kLeastNormal = std::numeric_limits<float>::min();
  ++subnormal_panels;
  const Scratch<float> limits(width);
  std::fill_n(limits.data(), width, 0.0F);
  for (const float* row = panel; row < panel + k * width; row += width) {
    for (int64_t j = 0; j < width; ++j)
      limits[j] = std::abs(row[j]) > 0x1p30F * kLeastNormal ? kLeastNormal : limits[j];
  }
  for (float* row = panel; row < panel + k * width; row += width) {
    for (int64_t j = 0; j < width; ++j) row[j] = std::abs(row[j]) < limits[j] ? 0 : row[j];
  }
}

}  // namespace

int64_t panel_width(int64_t n) {
  n = std::max<int64_t>(n, 1);
  return round_up(ceil_div(n, ceil_div(n, kernels().max_panel_width)), kernels().lanes);
}

void pack_panel(float* out, int64_t width, const RightMatrix& b, int64_t k, int64_t columns) {
  if (b.column_stride == 1) return kernels().copy_rows(out, width, b.data, b.row_stride, k, columns);
  if (columns < width) std::fill_n(out, k * width, 0.0F);
  if (b.row_stride == 1) return kernels().transpose(out, width, b.data, b.column_stride, columns, k);
  for (int64_t i = 0; i < k; ++i) {
    for (int64_t j = 0; j < columns; ++j) out[i * width + j] = b.data[i * b.row_stride + j * b.column_stride];
  }
}

uint64_t panels_with_subnormals() { return subnormal_panels; }

void pack_weight(const Context& context, float* out, const RightMatrix& b, int64_t k, int64_t n) {
  // Transposing jumps about in both operands. It works between two blocks in cache, so that memory is
  // read and written in order.
  constexpr int64_t kRows = 784;
  const int64_t width = panel_width(n);
  context.parallel_for(ceil_div(n, width), k * width, [&](int64_t begin, int64_t end) {
    const Scratch<float> source(kRows * width);
    const Scratch<float> block(kRows * width);
    for (int64_t column = begin * width; column < end * width; column += width) {
      bool has_subnormals = false;
      for (int64_t row = 0; row < k; row += kRows) {
        const int64_t rows = std::min(kRows, k - row);
        const int64_t columns = std::min(width, n - column);
        RightMatrix part{b.data + column * b.column_stride + row * b.row_stride, b.row_stride,
                         b.column_stride};
        if (part.row_stride == 1) {
          for (int64_t j = 0; j < columns; ++j)
            std::copy_n(part.data + j * part.column_stride, rows, source.data() + j * kRows);
          part = {source.data(), 1, kRows};
        }
        pack_panel(block.data(), width, part, rows, columns);
        float* const to = out + column * k + row * width;
        if (b.words == Words::floats)
          has_subnormals =
              kernels().copy_finding_subnormals(to, block.data(), rows * width) || has_subnormals;
        else
          std::memcpy(to, block.data(), rows * width * sizeof(float));
      }
      if (has_subnormals) flush_subnormals(out + column * k, k, width);
    }
  });
}

void gemm(const Context& context, const GemmShape& shape, FunctionRef<GemmOperands(int64_t)> operands) {
  if (shape.batch == 0 || shape.m == 0 || shape.n == 0) return;
  const int64_t width = panel_width(shape.n);
  const int64_t panels = ceil_div(shape.n, width);
  const RightMatrix first = operands(0).b;
  // Each block of rows would pack the right side anew.
  if (shape.batch == 1 && shape.m > kMaxBlockRows && shape.k > 0 && first.width == 0) {
    GemmOperands g = operands(0);
    const Scratch<float> packed(panels * width * shape.k);
    context.parallel_for(panels, shape.k * width, [&](int64_t begin, int64_t end) {
      for (int64_t j = begin * width; j < end * width; j += width) {
        pack_panel(packed.data() + j * shape.k, width,
                   {g.b.data + j * g.b.column_stride, g.b.row_stride, g.b.column_stride}, shape.k,
                   std::min(width, shape.n - j));
      }
    });
    g.b.data = packed.data();
    g.b.width = width;
    return gemm(context, shape, [&](int64_t) { return g; });
  }
  const int64_t block_rows = round_up(ceil_div(shape.m, ceil_div(shape.m, kMaxBlockRows)), 6);
  // A block and the one being prefetched take a quarter of L2, which a sibling thread may share.
  const Depth depth(shape,
                    std::clamp<int64_t>(l2_cache_bytes() / 8 / (width * int64_t{sizeof(float)}), 256, 1024),
                    is_widened(first.words) ? kInt4Group : 1);
  const int64_t span =
      first.words == Words::floats && width == kernels().max_panel_width ? kernels().span(shape.m) : 1;
  // The unit of work is one row of one panel, ordered by item, block of rows, panel and row. Threads
  // so get equal shares of any shape, and a result does not depend on how many there are.
  const int64_t per_item = shape.m * panels;
  const int64_t cost = shape.k * width / (shape.m <= kFewRows ? 4 : 16) + width;
  const auto run = [&](int64_t unit, int64_t end) {
    while (unit < end) {
      const int64_t first_row = unit % per_item / (block_rows * panels) * block_rows;
      const int64_t rows = std::min(block_rows, shape.m - first_row);
      const int64_t in_block = unit % per_item - first_row * panels;
      const int64_t panel = in_block / rows;
      Task task{first_row + in_block % rows, std::min(rows - in_block % rows, end - unit), panel * width,
                std::min(width, shape.n - panel * width), -1};
      const GemmOperands g = operands(unit / per_item);
      check(g.b.width == 0 || g.b.width == width, "the weight was packed for another instruction set");
      if (g.b.width != 0 && task.rows == shape.m && unit + span * shape.m <= end &&
          task.column + span * width <= shape.n)
        task.columns = span * width;
      unit += task.rows * ceil_div(task.columns, width);
      if (unit % per_item != 0 && panels > 1) task.next_column = (panel + 1) % panels * width;
      multiply_panel(shape, g, depth, width, task);
    }
  };
  // Cutting a short panel's rows would stream its weights twice.
  context.parallel_for(shape.batch * per_item, cost, run, shape.m <= kMaxBlockRows / 2 ? shape.m * span : 1);
}

}  // namespace taper::detail::cpu
