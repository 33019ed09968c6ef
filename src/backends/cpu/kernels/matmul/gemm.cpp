// Runs the plan of a matmul. From the outside in, the loops are over
//
//   the items of the batch, the blocks of A's rows, the panels of B, the blocks of K, and the tiles of rows.
//
// The plan's LoopOrder may swap the first two. Threads share the first three. A GemmWorker runs the fourth.
// The last is inside the micro-kernel, where a block of B stays in L2 while tiles of A pass over it.
#include "backends/cpu/kernels/matmul/gemm.h"

#include <algorithm>
#include <optional>

#include "backends/cpu/kernels/matmul/gemm_worker.h"

namespace taper::detail::cpu {
namespace {

// Each thread keeps its own panels, so that they stay in its cache from one call to the next.
void run_tasks_in_place(const Context& context, const GemmPlan& plan, const WorkUnits& units,
                        GemmBatch operands) {
  const int64_t parts = context.threads_for(units.count(), units.cost());
  context.parallel_for(parts, Context::kGrain, [&](int64_t begin, int64_t end) {
    GemmWorker worker(plan, units.max_block_rows());
    ItemRange range{units.count() * begin / parts, units.count() * end / parts};
    const Scratch<GemmTask> tasks(range.size());
    int64_t count = 0;
    while (range.size() > 0) tasks[count++] = units.take_task(range);
    if (plan.reuse == WeightReuse::backwards) std::reverse(tasks.data(), tasks.data() + count);
    for (int64_t i = 0; i < count; ++i) {
      tasks[i].next_panel = i + 1 < count ? tasks[i + 1].panel : -1;
      worker.run(operands(tasks[i].item), tasks[i]);
    }
  });
}

void run_tasks(const Context& context, const GemmPlan& plan, GemmBatch operands) {
  const WorkUnits units(context, plan);
  if (plan.reuse != WeightReuse::none) return run_tasks_in_place(context, plan, units, operands);
  context.share(units.count(), units.cost(), [&](NextRange next_range) {
    GemmWorker worker(plan, units.max_block_rows());
    while (std::optional<ItemRange> range = next_range()) {
      while (range->size() > 0) {
        const GemmTask task = units.take_task(*range);
        worker.run(operands(task.item), task);
      }
    }
  });
}

// How the default kernel reads a float32 B where it lies.
struct TinyMatrix {
  const Word* data;
  int64_t width;              // The columns of one panel.
  int64_t row_stride;         // Inside a panel.
  int64_t panel_stride;       // From one panel to the next.
  int64_t column_stride = 0;  // If it is not 0, the columns are contiguous, and each result is a dot product.
};

// Returns B if the matmul is so small that planning it would take as long as its arithmetic.
std::optional<TinyMatrix> tiny_matrix(const GemmShape& shape, const GemmOperands& operands) {
  // No plan cuts a K of this length into blocks, so both ways round alike.
  constexpr int64_t kMaxDepth = 256;
  constexpr int64_t kMaxProducts = 65536;
  const bool is_small = shape.batch == 1 && shape.segments.empty() && !shape.row_offsets &&
                        shape.k <= kMaxDepth &&
                        shape.m * shape.n <= kMaxProducts / std::max<int64_t>(shape.k, 2);
  if (!is_small || !operands.epilogue || operands.first_column != 0) return std::nullopt;
  if (const auto* weight = std::get_if<PackedWeight>(&operands.b)) {
    if (weight->layout.format != NumberFormat::float32 || !weight->layout.is_plain()) return std::nullopt;
    return TinyMatrix{weight->data, weight->layout.width, weight->layout.width, weight->panel_words()};
  }
  const auto& b = std::get<StridedMatrix>(operands.b);
  const bool is_plain = b.format == NumberFormat::float32 && operands.a.format == NumberFormat::float32 &&
                        !operands.epilogue->rounded.data && !operands.epilogue->quantized;
  if (!is_plain || shape.k == 0) return std::nullopt;
  const int64_t width = panel_width(shape.n);
  // The kernel reads whole vectors, which must not run past the end of B.
  if (b.column_stride == 1 && shape.n % kernels().lanes == 0)
    return TinyMatrix{b.data, width, b.row_stride, width};
  if (b.row_stride == 1 && b.column_stride != 0 && shape.m <= kMaxRowsWithoutPacking)
    return TinyMatrix{b.data, width, width, 0, b.column_stride};
  return std::nullopt;
}

void multiply_tiny(const GemmShape& shape, const GemmOperands& operands, const TinyMatrix& b) {
  static const MicroKernel& kernel = *kernels().default_micro_kernel(NumberFormat::float32);
  const Epilogue& epilogue = *operands.epilogue;
  const Scratch<float> sums(epilogue.program ? shape.m * shape.n : 0);
  const Segment whole{0, shape.k};
  Strip strip{.rows = shape.m,
              .columns = 0,
              .a = operands.a.data,
              .lda = operands.a.stride,
              .segments = {&whole, 1},
              .b = b.data,
              .ldb = b.row_stride,
              .c = epilogue.program ? sums.data() : operands.c,
              .ldc = epilogue.program ? shape.n : operands.ldc};
  // The kernel adds nothing to finished dot products, and only applies the epilogue.
  const Scratch<float> dots(b.column_stride != 0 ? shape.m * b.width : 0);
  for (int64_t column = 0; column < shape.n; column += b.width, strip.b += b.panel_stride) {
    strip.columns = std::min(b.width, shape.n - column);
    strip.epilogue = epilogue.tile_at(0, column);
    if (b.column_stride != 0) {
      for (int64_t row = 0; row < shape.m; ++row) {
        kernels().dot_products(
            &dots[row * b.width], strip.columns, reinterpret_cast<const float*>(strip.row_of_a(row)),
            reinterpret_cast<const float*>(b.data + column * b.column_stride), b.column_stride, shape.k);
      }
      strip.segments = {};
      strip.partial = dots.data();
      strip.ldp = b.width;
    }
    kernel.multiply(strip);
    strip.c += strip.columns;
  }
  if (epilogue.program)
    epilogue.run_program(operands.c, operands.ldc, sums.data(), shape.n, shape.m, shape.n);
}

}  // namespace

void run_gemm(const Context& context, const GemmPlan& plan, GemmBatch operands) {
  if (plan.strategy != GemmStrategy::pack_once) return run_tasks(context, plan, operands);
  const GemmShape& shape = plan.shape;
  const Scratch<Word> panels(ceil_div(shape.n, plan.layout.width) * plan.layout.panel_words(shape.k));
  GemmOperands only = operands(0);
  only.b = pack_for_kernel(context, panels.data(), *plan.kernel, std::get<StridedMatrix>(only.b), shape.k,
                           shape.n);
  run_tasks(context, plan, [&](int64_t /*item*/) { return only; });
}

void gemm(const Context& context, const GemmShape& shape, GemmBatch operands) {
  if (shape.batch == 0 || shape.m == 0 || shape.n == 0) return;
  const GemmOperands first = operands(0);
  if (const auto b = tiny_matrix(shape, first)) return multiply_tiny(shape, first, *b);
  const MicroKernel& kernel = choose_micro_kernel(shape, first.a.format, first.b);
  run_gemm(context, plan_gemm(shape, kernel, first.b), operands);
}

}  // namespace taper::detail::cpu
