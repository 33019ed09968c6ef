// Blocking and threading of matrix products. A block of B stays in L2 while tiles of A pass over it,
// and the next block is prefetched meanwhile, so weights stream from memory at no extra cost.
#include "cpu/gemm.h"

#include <algorithm>

#include "base/machine.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

// Rows that share one pass over B.
constexpr int64_t kMaxBlockRows = 264;
// Up to this many rows, packing B costs more than it saves.
constexpr int64_t kFewRows = 3;

// K cut into blocks, each a list of segments.
struct Depth {
  Depth(const GemmShape& shape, int64_t width) {
    // A block and the one being prefetched take a quarter of L2, which a sibling thread may share.
    const int64_t limit =
        std::clamp<int64_t>(l2_cache_bytes() / 8 / (width * int64_t{sizeof(float)}), 256, 1024);
    const int64_t target = ceil_div(shape.k, std::max<int64_t>(1, ceil_div(shape.k, limit)));
    const Segment whole{0, shape.k};
    int64_t k = 0;
    for (Segment rest : shape.segments.empty() ? std::span(&whole, 1) : shape.segments) {
      while (rest.length > 0) {
        const int64_t length = std::min(rest.length, first_k.back() + target - k);
        segments.push_back({rest.offset, length});
        rest = {rest.offset + length, rest.length - length};
        k += length;
        if (k - first_k.back() == target && k < shape.k) end_block(k);
      }
    }
    end_block(k);
  }

  void end_block(int64_t k) {
    first_k.push_back(k);
    first_segment.push_back(segments.size());
  }
  int64_t blocks() const { return first_k.size() - 1; }
  int64_t length(int64_t block) const { return first_k[block + 1] - first_k[block]; }

  SmallVector<Segment> segments;
  Shape first_k{0}, first_segment{0};
};

// Some rows of one panel of C.
struct Task {
  int64_t row, rows, column, columns;
  int64_t next_column;  // Of the panel that this thread takes next, or -1.
};

void multiply_by_dots(const GemmShape& shape, const GemmOperands& g, const Task& task,
                      const Epilogue& epilogue) {
  float* c = g.c + task.row * g.ldc + task.column;
  for (int64_t i = 0; i < task.rows; ++i) {
    float* out = c + i * g.ldc;
    kernels().dots(out, task.columns, g.a + (task.row + i) * g.lda,
                   g.b.data + task.column * g.b.column_stride, g.b.column_stride, shape.k);
    for (int64_t j = 0; epilogue.bias && j < task.columns; ++j) out[j] += epilogue.bias[j];
  }
  finish(epilogue, c, task.rows, task.columns, g.ldc);
}

void multiply_panel(const GemmShape& shape, const GemmOperands& g, const Depth& depth, int64_t width,
                    const Task& task) {
  const Kernels& simd = kernels();
  Epilogue epilogue = g.epilogue;
  if (epilogue.bias) epilogue.bias += task.column;
  if (epilogue.residual) epilogue.residual += task.row * g.ldc + task.column;
  const bool packed = g.b.width != 0;
  const bool few = !packed && shape.m <= kFewRows && shape.segments.empty();
  if (few && g.b.row_stride == 1) return multiply_by_dots(shape, g, task, epilogue);
  const bool in_place = few && g.b.column_stride == 1 && task.columns % simd.lanes == 0;
  const Scratch<float> panel(packed || in_place ? 0 : depth.length(0) * width);

  Strip strip{.rows = task.rows,
              .columns = task.columns,
              .a = g.a + task.row * g.lda,
              .lda = g.lda,
              .row_offsets = shape.row_offsets ? shape.row_offsets + task.row : nullptr,
              .segments = {},
              .b = panel.data(),
              .ldb = in_place ? g.b.row_stride : width,
              .c = g.c + task.row * g.ldc + task.column,
              .ldc = g.ldc,
              .bias = epilogue.bias};
  for (int64_t block = 0; block < depth.blocks(); ++block) {
    const int64_t k = depth.first_k[block];
    const bool last = block + 1 == depth.blocks();
    strip.segments = {depth.segments.begin() + depth.first_segment[block],
                      depth.segments.begin() + depth.first_segment[block + 1]};
    strip.accumulate = block > 0;
    if (packed) {
      strip.b = g.b.data + task.column * shape.k + k * width;
      strip.upcoming = {};
      if (!last)
        strip.upcoming = std::span(strip.b + depth.length(block) * width, depth.length(block + 1) * width);
      else if (task.next_column >= 0)
        strip.upcoming = std::span(g.b.data + task.next_column * shape.k, depth.length(0) * width);
    } else {
      RightMatrix part = g.b;
      part.data += k * part.row_stride + task.column * part.column_stride;
      if (in_place)
        strip.b = part.data;
      else
        pack_panel(panel.data(), width, part, depth.length(block), task.columns);
    }
    if (last) {
      strip.residual = std::exchange(epilogue.residual, nullptr);
      strip.clamp = epilogue.activation == Step::clamp;
      strip.low = static_cast<float>(epilogue.constants.real[0]);
      strip.high = static_cast<float>(epilogue.constants.real[1]);
    }
    simd.multiply(strip);
  }
  if (!strip.clamp) finish(epilogue, strip.c, task.rows, task.columns, g.ldc);
}

}  // namespace

int64_t panel_width(int64_t n) {
  n = std::max<int64_t>(n, 1);
  return round_up(ceil_div(n, ceil_div(n, kernels().max_panel_width)), kernels().lanes);
}

void pack_panel(float* out, int64_t width, const RightMatrix& b, int64_t k, int64_t columns) {
  if (columns < width) std::fill_n(out, k * width, 0.0F);
  if (b.row_stride == 1 && b.column_stride != 1)
    return kernels().transpose(out, width, b.data, b.column_stride, columns, k);
  for (int64_t i = 0; i < k; ++i) {
    const float* row = b.data + i * b.row_stride;
    if (b.column_stride == 1) {
      std::copy_n(row, columns, out + i * width);
    } else {
      for (int64_t j = 0; j < columns; ++j) out[i * width + j] = row[j * b.column_stride];
    }
  }
}

void pack_weight(const Context& context, float* out, const RightMatrix& b, int64_t k, int64_t n) {
  // Transposing jumps about in both operands. It works between two blocks in cache, so that memory is
  // read and written in order.
  constexpr int64_t kRows = 784;
  const int64_t width = panel_width(n);
  context.parallel_for(ceil_div(n, width), k * width, [&](int64_t begin, int64_t end) {
    const Scratch<float> source(kRows * width);
    const Scratch<float> block(kRows * width);
    for (int64_t column = begin * width; column < end * width; column += width) {
      for (int64_t row = 0; row < k; row += kRows) {
        const int64_t rows = std::min(kRows, k - row);
        const int64_t columns = std::min(width, n - column);
        RightMatrix part{b.data + column * b.column_stride + row * b.row_stride, b.row_stride,
                         b.column_stride};
        if (part.row_stride == 1) {
          for (int64_t j = 0; j < columns; ++j)
            kernels().flush_subnormals(source.data() + j * kRows, part.data + j * part.column_stride, rows);
          part = {source.data(), 1, kRows};
        }
        pack_panel(block.data(), width, part, rows, columns);
        kernels().flush_subnormals(out + column * k + row * width, block.data(), rows * width);
      }
    }
  });
}

void finish(const Epilogue& epilogue, float* c, int64_t rows, int64_t columns, int64_t ldc) {
  if (columns == ldc) columns *= std::exchange(rows, 1);
  if (epilogue.residual) kernels().step(Step::add)({c, {c, epilogue.residual}, columns, kUnit, rows, ldc});
  if (epilogue.activation != Step::identity) {
    step_function(epilogue.activation, DType::float32)({c, {c}, columns, epilogue.constants, rows, ldc});
  }
}

void gemm(const Context& context, const GemmShape& shape, FunctionRef<GemmOperands(int64_t)> operands) {
  if (shape.batch == 0 || shape.m == 0 || shape.n == 0) return;
  const int64_t width = panel_width(shape.n);
  const int64_t panels = ceil_div(shape.n, width);
  const int64_t block_rows = round_up(ceil_div(shape.m, ceil_div(shape.m, kMaxBlockRows)), 6);
  const Depth depth(shape, width);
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
      unit += task.rows;
      if (unit % per_item != 0 && panels > 1) task.next_column = (panel + 1) % panels * width;
      multiply_panel(shape, g, depth, width, task);
    }
  };
  // Cutting a short panel's rows would stream its weights twice.
  context.parallel_for(shape.batch * per_item, cost, run, shape.m <= kMaxBlockRows / 2 ? shape.m : 1);
}

}  // namespace taper::detail::cpu
