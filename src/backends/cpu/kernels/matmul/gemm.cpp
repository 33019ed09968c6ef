// Runs the plan of a matmul. From the outside in, the loops are over
//
//   the items of the batch, the blocks of A's rows, the panels of B, the blocks of K, and the tiles of rows.
//
// The plan's LoopOrder may swap the first two. Threads share the first three. The last is inside the
// micro-kernel, where a block of B stays in L2 while tiles of A pass over it.
#include "backends/cpu/kernels/matmul/gemm.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "base/memory.h"
#include "core/fused/quant_params.h"

namespace taper::detail::cpu {
namespace {

// K cut into blocks of equal length, each of which is a list of segments.
class DepthBlocks {
 public:
  explicit DepthBlocks(const GemmPlan& plan)
      : max_count_(std::max<int64_t>(1, ceil_div(plan.shape.k, plan.max_block_depth))),
        segments_(std::ssize(plan.shape.segments) + max_count_),
        starts_(max_count_ + 1) {
    const GemmShape& shape = plan.shape;
    // A group of int4 values is also a whole number of words in every other format.
    const bool widens = plan.strategy == GemmStrategy::widen_each_block;
    const int64_t multiple = widens ? kInt4Group : plan.kernel->tile.depth;
    const int64_t block_length = round_up(ceil_div(shape.k, max_count_), multiple);

    const Segment whole{0, shape.k};
    Start next{0, 0};
    starts_[0] = next;
    for (Segment rest : shape.segments.empty() ? std::span(&whole, 1) : shape.segments) {
      while (rest.length > 0) {
        const int64_t block_end = starts_[count_].k + block_length;
        const int64_t length = std::min(rest.length, block_end - next.k);
        segments_[next.segment] = {rest.offset, length};
        rest = {rest.offset + length, rest.length - length};
        next = {next.k + length, next.segment + 1};
        if (next.k == block_end && next.k < shape.k) end_block(next);
      }
    }
    end_block(next);
  }

  int64_t count() const { return count_; }
  int64_t first_k(int64_t block) const { return starts_[block].k; }
  // No block is longer than the first.
  int64_t length(int64_t block) const { return starts_[block + 1].k - starts_[block].k; }
  std::span<const Segment> segments(int64_t block) const {
    return {segments_.data() + starts_[block].segment, segments_.data() + starts_[block + 1].segment};
  }

 private:
  struct Start {
    int64_t k;
    int64_t segment;
  };

  void end_block(Start next) {
    ++count_;
    starts_[count_] = next;
  }

  int64_t max_count_;
  int64_t count_ = 0;
  Scratch<Segment> segments_;
  Scratch<Start> starts_;
};

// Some rows of one panel of C, or of several panels if the plan joins them.
struct Task {
  int64_t item;
  int64_t row;
  int64_t rows;
  int64_t panel;
  int64_t columns;
  int64_t next_panel;  // The panel that this thread takes next, or -1.
};

// One thread's packed copy of some rows of A, for a kernel that has a left packer. The copy serves every
// panel that those rows meet.
class PackedRows {
 public:
  PackedRows(const GemmPlan& plan, const DepthBlocks& blocks)
      : kernel_(*plan.kernel),
        blocks_(blocks),
        words_(plan.block_rows *
               (kernel_.left_packer.header_words + round_up(plan.shape.k, kernel_.tile.depth))) {}

  // Packs the rows that `strip` names, unless the last task had the same ones.
  void pack(const Task& task, Strip strip) {
    if (task.item == last_.item && task.row == last_.row && task.rows == last_.rows) return;
    last_ = task;
    for (int64_t block = 0; block < blocks_.count(); ++block) {
      strip.segments = blocks_.segments(block);
      kernel_.left_packer.pack(block_data(block), strip);
    }
  }

  // Makes `strip` read one block of the copy.
  void select(int64_t block, Strip& strip) {
    segment_ = {0, blocks_.length(block)};
    strip.a = block_data(block);
    strip.lda = kernel_.left_packer.header_words + round_up(segment_.length, kernel_.tile.depth);
    strip.row_offsets = nullptr;
    strip.segments = {&segment_, 1};
  }

 private:
  // Where there are several blocks, they have no headers.
  Word* block_data(int64_t block) const {
    return words_.data() + round_up(last_.rows, kernel_.tile.rows) * blocks_.first_k(block);
  }

  const MicroKernel& kernel_;
  const DepthBlocks& blocks_;
  Scratch<Word> words_;
  Task last_{};
  Segment segment_{};
};

// Computes one task, by the plan's strategy.
class TaskRunner {
 public:
  // `packed_rows` is null if the kernel reads A in place.
  TaskRunner(const GemmPlan& plan, const DepthBlocks& blocks, const GemmOperands& operands, const Task& task,
             PackedRows* packed_rows)
      : plan_(plan),
        blocks_(blocks),
        operands_(operands),
        task_(task),
        packed_rows_(packed_rows),
        width_(plan.layout.width),
        column_(task.panel * width_),
        epilogue_(operands.epilogue ? operands.epilogue->at(task.row, operands.first_column + column_)
                                    : Epilogue()),
        sums_stride_(task.columns < width_ ? width_of_last_panel() : task.columns),
        sums_(needs_sums() ? task.rows * sums_stride_ : 0),
        strip_{.rows = task.rows,
               .columns = task.columns,
               .a = operands.a.data + (plan.shape.row_offsets ? 0 : task.row * operands.a.stride),
               .lda = operands.a.stride,
               .row_offsets = plan.shape.row_offsets ? plan.shape.row_offsets + task.row : nullptr,
               .segments = {},
               .b = nullptr,
               .ldb = width_,
               .c = sums_.data(),
               .ldc = sums_stride_,
               .ldp = sums_stride_} {
    if (const auto* weight = std::get_if<PackedWeight>(&operands.b); weight && weight->column_scales)
      strip_.column_scales = weight->column_scales + operands.first_column + column_;
    if (epilogue_.quantized) select_quantized_part();
    if (packed_rows_) packed_rows_->pack(task, strip_);
  }

  void run() {
    switch (plan_.strategy) {
      case GemmStrategy::prepacked:
      case GemmStrategy::pack_once:
        run_prepacked();
        break;
      case GemmStrategy::pack_each_block:
        run_packing_each_block();
        break;
      case GemmStrategy::read_in_place:
        run_in_place();
        break;
      case GemmStrategy::dot_products:
        run_dot_products();
        break;
      case GemmStrategy::widen_each_block:
        run_widening_each_block();
        break;
      case GemmStrategy::widen_in_registers:
        run_widening_in_registers();
        break;
    }
    if (epilogue_.program) run_epilogue_program();
  }

 private:
  int64_t width_of_last_panel() const {
    return plan_.strategy == GemmStrategy::widen_in_registers ? width_ : round_up(task_.columns, simd_.lanes);
  }

  // Sums that are not yet results wait in a compact buffer. The rows of C are often a multiple of 4 KB apart,
  // and so would push each other out of L1.
  bool needs_sums() const {
    return epilogue_.program || blocks_.count() > 1 || plan_.strategy == GemmStrategy::dot_products ||
           plan_.strategy == GemmStrategy::widen_in_registers;
  }

  float* results() const { return operands_.c + task_.row * operands_.ldc + column_; }

  void select_quantized_part() {
    QuantizedEpilogue& part = strip_.quantized;
    const int64_t column = operands_.first_column + column_;
    part = *epilogue_.quantized;
    part.column_sums += column;
    if (part.per_row) {
      part.input_scales += task_.row;
      part.input_zeros += task_.row;
    }
    if (part.residual) part.residual += task_.row * part.residual_stride + column;
    if (part.out) part.out += task_.row * part.out_stride + column;
    // The program reads floats, so the kernel must not quantize.
    if (epilogue_.program) bytes_after_program_ = std::exchange(part.out, nullptr);
  }

  // Makes the next call to the kernel apply the epilogue.
  void prepare_last_call() {
    strip_.epilogue = epilogue_.tile;
    if (epilogue_.program) return;
    strip_.c = results();
    strip_.ldc = operands_.ldc;
  }

  // Calls the kernel on one block of K, whose part of B starts at `b`.
  void multiply_block(int64_t block, const Word* b) {
    strip_.b = b;
    strip_.segments = blocks_.segments(block);
    if (packed_rows_) packed_rows_->select(block, strip_);
    strip_.raw_sums = block + 1 < blocks_.count();
    if (!strip_.raw_sums) prepare_last_call();
    plan_.kernel->multiply(strip_);
    strip_.partial = sums_.data();
  }

  // Applies the tile's part of the epilogue to complete sums, by calling the kernel with no segments.
  void finish_sums() {
    strip_.partial = sums_.data();
    prepare_last_call();
    plan_.kernel->multiply(strip_);
  }

  void run_prepacked() {
    const auto& weight = std::get<PackedWeight>(operands_.b);
    const Word* const panel = weight.panel(task_.panel);
    strip_.panel_stride = weight.panel_words();
    for (int64_t block = 0; block < blocks_.count(); ++block) {
      if (block + 1 < blocks_.count())
        strip_.prefetch = std::span(panel + blocks_.first_k(block + 1) * width_, block_words(block + 1));
      else if (task_.next_panel >= 0)
        strip_.prefetch = std::span(weight.panel(task_.next_panel), block_words(0));
      else
        strip_.prefetch = {};
      multiply_block(block, panel + blocks_.first_k(block) * width_);
    }
  }

  void run_packing_each_block() {
    const Scratch<Word> buffer(block_words(0));
    for (int64_t block = 0; block < blocks_.count(); ++block) {
      plan_.kernel->right_packer.pack(buffer.data(), width_, strided_block(block), blocks_.length(block),
                                      task_.columns);
      multiply_block(block, buffer.data());
    }
  }

  void run_in_place() {
    // The kernel reads whole vectors, which in the last panel could run past the end of B.
    if (task_.columns % simd_.lanes != 0) return run_packing_each_block();
    strip_.ldb = strided_block(0).row_stride;
    for (int64_t block = 0; block < blocks_.count(); ++block)
      multiply_block(block, strided_block(block).data);
  }

  void run_dot_products() {
    const StridedMatrix b = strided_block(0);
    for (int64_t row = 0; row < task_.rows; ++row) {
      simd_.dot_products(sums_.data() + row * sums_stride_, task_.columns,
                         reinterpret_cast<const float*>(strip_.row_of_a(row)),
                         reinterpret_cast<const float*>(b.data), b.column_stride, plan_.shape.k);
    }
    finish_sums();
  }

  void run_widening_each_block() {
    const LowPrecisionPanel panel = low_precision_panel();
    const Scratch<float> buffer(block_words(0));
    for (int64_t block = 0; block < blocks_.count(); ++block) {
      simd_.widen(buffer.data(), panel, blocks_.first_k(block), blocks_.length(block));
      multiply_block(block, as_words(buffer.data()));
    }
  }

  void run_widening_in_registers() {
    simd_.multiply_widening(sums_.data(), reinterpret_cast<const float*>(strip_.a), strip_.lda, task_.rows,
                            low_precision_panel(), plan_.shape.k);
    finish_sums();
  }

  void run_epilogue_program() const {
    float* const sums = sums_.data();
    if (!bytes_after_program_)
      return epilogue_.run_program(results(), operands_.ldc, sums, sums_stride_, task_.rows, task_.columns);
    epilogue_.run_program(sums, sums_stride_, sums, sums_stride_, task_.rows, task_.columns);
    simd_.quantize(bytes_after_program_, strip_.quantized.out_stride, sums, sums_stride_, task_.rows,
                   task_.columns, strip_.quantized.quantizer);
  }

  int64_t block_words(int64_t block) const { return plan_.layout.panel_words(blocks_.length(block)); }

  StridedMatrix strided_block(int64_t block) const {
    return std::get<StridedMatrix>(operands_.b).from(blocks_.first_k(block), column_);
  }

  LowPrecisionPanel low_precision_panel() const {
    const auto& weight = std::get<PackedWeight>(operands_.b);
    // A word holds the scales of two groups.
    const int64_t scale_words = ceil_div(plan_.shape.k, 2 * kInt4Group);
    return {.format = weight.layout.format,
            .data = weight.panel(task_.panel),
            .width = width_,
            .columns = task_.columns,
            .column_scales = strip_.column_scales,
            .group_scales = weight.group_scales ? weight.group_scales + column_ * scale_words : nullptr};
  }

  const Kernels& simd_ = kernels();
  const GemmPlan& plan_;
  const DepthBlocks& blocks_;
  const GemmOperands& operands_;
  const Task& task_;
  PackedRows* packed_rows_;
  int64_t width_;
  int64_t column_;  // The task's first column.
  Epilogue epilogue_;
  int64_t sums_stride_;
  Scratch<float> sums_;
  Strip strip_;
  uint8_t* bytes_after_program_ = nullptr;
};

// Numbers the work so that threads can share it. A unit is one row of one panel, which is fine enough to give
// the threads equal shares of any shape.
//
// A sweep is one pass down the rows of A. Units are ordered by sweep, block of rows, panel and row. With
// items_then_rows each item has its own sweep. With rows_then_items there is one sweep, which has the panels
// of all items.
class WorkUnits {
 public:
  explicit WorkUnits(const GemmPlan& plan)
      : plan_(plan),
        panels_(ceil_div(plan.shape.n, plan.layout.width)),
        items_in_sweep_(plan.order == LoopOrder::rows_then_items ? plan.shape.batch : 1),
        panels_in_sweep_(items_in_sweep_ * panels_),
        units_in_sweep_(panels_in_sweep_ * plan.shape.m) {}

  int64_t count() const { return plan_.shape.batch * panels_ * plan_.shape.m; }

  // Returns the cost of a unit for parallel_for. With up to three rows, reading B takes longer than
  // multiplying.
  int64_t cost() const {
    const int64_t width = plan_.layout.width;
    const int64_t products_per_operation = plan_.shape.m <= 3 ? 4 : 16;
    return plan_.shape.k * width / products_per_operation + width;
  }

  // Returns the units that should stay on one thread. Cutting a panel's rows makes two threads stream its
  // weights, which only many rows repay.
  int64_t granule() const {
    constexpr int64_t kMaxUncutRows = 132;
    return plan_.shape.m <= kMaxUncutRows ? plan_.shape.m * plan_.panels_at_once : 1;
  }

  // Returns the largest task that starts at `unit` and stays below `end`, and moves `unit` past it.
  Task take_task(int64_t& unit, int64_t end) const {
    const GemmShape& shape = plan_.shape;
    const int64_t width = plan_.layout.width;
    const int64_t in_sweep = unit % units_in_sweep_;
    const int64_t block_start = in_sweep / (plan_.block_rows * panels_in_sweep_) * plan_.block_rows;
    const int64_t block_rows = std::min(plan_.block_rows, shape.m - block_start);
    const int64_t in_block = in_sweep - block_start * panels_in_sweep_;
    const int64_t row_in_block = in_block % block_rows;
    const int64_t panel_in_sweep = in_block / block_rows;
    const int64_t panel = panel_in_sweep % panels_;
    const int64_t rows = std::min(block_rows - row_in_block, end - unit);

    const int64_t joined = plan_.panels_at_once;
    const bool joins_panels = plan_.strategy == GemmStrategy::prepacked && rows == shape.m &&
                              unit + joined * rows <= end && (panel + joined) * width <= shape.n;
    const int64_t panels = joins_panels ? joined : 1;
    const bool item_goes_on =
        items_in_sweep_ == 1 ? in_sweep + rows * panels < units_in_sweep_ : panel + panels < panels_;
    const Task task{.item = unit / units_in_sweep_ * items_in_sweep_ + panel_in_sweep / panels_,
                    .row = block_start + row_in_block,
                    .rows = rows,
                    .panel = panel,
                    .columns = std::min(panels * width, shape.n - panel * width),
                    .next_panel = item_goes_on && panels_ > 1 ? (panel + 1) % panels_ : -1};
    unit += rows * panels;
    return task;
  }

 private:
  const GemmPlan& plan_;
  int64_t panels_;  // In one item.
  int64_t items_in_sweep_;
  int64_t panels_in_sweep_;
  int64_t units_in_sweep_;
};

void run_tasks(const Context& context, const GemmPlan& plan, GemmBatch operands) {
  const DepthBlocks blocks(plan);
  const WorkUnits units(plan);
  const auto run_range = [&](int64_t unit, int64_t end, PackedRows* packed_rows) {
    while (unit < end) {
      const Task task = units.take_task(unit, end);
      const GemmOperands item = operands(task.item);
      TaskRunner(plan, blocks, item, task, packed_rows).run();
    }
  };
  const auto run_thread = [&](int64_t begin, int64_t end) {
    if (!plan.kernel->left_packer.pack) return run_range(begin, end, nullptr);
    PackedRows packed_rows(plan, blocks);
    run_range(begin, end, &packed_rows);
  };
  context.parallel_for(units.count(), units.cost(), run_thread, units.granule());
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
  const MicroKernel& kernel = choose_micro_kernel(shape, first.a.format, first.b);
  run_gemm(context, plan_gemm(shape, kernel, first.b), operands);
}

}  // namespace taper::detail::cpu
