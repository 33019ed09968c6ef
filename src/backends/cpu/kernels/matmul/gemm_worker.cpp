#include "backends/cpu/kernels/matmul/gemm_worker.h"

#include <algorithm>
#include <span>
#include <utility>

#include "backends/cpu/kernels/matmul/unpaired.h"
#include "base/memory.h"
#include "core/fused/quant_params.h"

namespace taper::detail::cpu {
namespace {

// Computes one task, by the plan's strategy.
class TaskRunner {
 public:
  // `packed_rows` is null if the kernel reads A in place.
  TaskRunner(const GemmPlan& plan, const DepthBlocks& blocks, const GemmOperands& operands,
             const GemmTask& task, PackedRows* packed_rows)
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
               .a = nullptr,
               .lda = 0,
               .segments = {},
               .b = nullptr,
               .ldb = width_,
               .c = sums_.data(),
               .ldc = sums_stride_,
               .ldp = sums_stride_} {
    select_rows(strip_, plan.shape, operands.a, task.row);
    if (const auto* weight = std::get_if<PackedWeight>(&operands.b); weight && weight->column_scales)
      strip_.column_scales = weight->column_scales + operands.first_column + column_;
    if (epilogue_.quantized) select_quantized_part();
    if (packed_rows_) packed_rows_->pack(task, operands.a);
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
      case GemmStrategy::pack_each_panel:
        run_packing_the_panel();
        break;
      case GemmStrategy::rescale_sums:
        run_rescaling_sums();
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
    if (has_second_pass()) run_second_pass();
  }

 private:
  int64_t width_of_last_panel() const {
    return plan_.strategy == GemmStrategy::widen_in_registers ? width_ : round_up(task_.columns, simd_.lanes);
  }

  // Whether the kernel's results still need a program, or rounding.
  bool has_second_pass() const { return epilogue_.program || epilogue_.rounded.data; }

  // Sums that are not yet results wait in a compact buffer. The rows of C are often a multiple of 4 KB apart,
  // and so would push each other out of L1.
  bool needs_sums() const {
    return has_second_pass() || blocks_.count() > 1 || plan_.strategy == GemmStrategy::dot_products ||
           plan_.strategy == GemmStrategy::widen_in_registers || !plan_.layout.is_plain();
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
    if (has_second_pass()) {
      if (const auto [words, stride] = epilogue_.rounded; words)
        strip_.final_c = {reinterpret_cast<const float*>(words), stride};
      else if (!bytes_after_program_)
        strip_.final_c = {results(), operands_.ldc};
      strip_.program_operand = epilogue_.full_operand();
      return;
    }
    strip_.c = results();
    strip_.ldc = operands_.ldc;
  }

  // Calls the kernel on one block of K, whose part of B starts at `b`. If it `finishes`, the last block
  // applies the epilogue. Otherwise that block leaves complete sums in the buffer.
  void multiply_block(int64_t block, const Word* b, bool finishes = true) {
    strip_.b = b;
    strip_.segments = blocks_.segments(block);
    if (packed_rows_) packed_rows_->select(strip_, first_row_, blocks_.first_k(block), blocks_.length(block));
    strip_.partial = block > 0 ? sums_.data() + (first_row_ - task_.row) * sums_stride_ : nullptr;
    strip_.raw_sums = block + 1 < blocks_.count();
    if (!strip_.raw_sums && finishes) prepare_last_call();
    plan_.kernel->multiply(strip_);
  }

  // Applies the tile's part of the epilogue to complete sums, by calling the default kernel with no segments.
  void finish_sums() {
    select_rows(strip_, plan_.shape, operands_.a, task_.row);
    strip_.rows = task_.rows;
    strip_.segments = {};
    strip_.prefetch = {};
    strip_.partial = strip_.c = sums_.data();
    prepare_last_call();
    simd_.default_micro_kernel(NumberFormat::float32)->multiply(strip_);
  }

  // Multiplies by all the blocks of a packed panel, and prefetches the start of `next_panel` unless it is
  // null.
  void multiply_panel(const Word* panel, const Word* next_panel, bool finishes = true) {
    const Word* const values = panel + plan_.layout.header_words * width_;
    strip_.column_headers = panel;
    for (int64_t block = 0; block < blocks_.count(); ++block) {
      if (block + 1 < blocks_.count())
        strip_.prefetch =
            std::span(values + blocks_.first_k(block + 1) * width_, blocks_.length(block + 1) * width_);
      else
        strip_.prefetch = std::span(next_panel, next_panel ? block_words(0) : 0);
      multiply_block(block, values + blocks_.first_k(block) * width_, finishes);
    }
  }

  // Gives the paired kernel the rows that may take it with this panel, and the default kernel the others.
  void multiply_checked_panel(const Word* panel, const Word* next_panel) {
    const BalancedPanel balanced{reinterpret_cast<const float*>(panel), width_};
    if (!plan_.kernel->is_paired || packed_rows_->all_pair_with(balanced))
      return multiply_panel(panel, next_panel);
    const std::span<const BalancedRow<float>> rows = packed_rows_->balanced_rows(task_);
    for_paired_runs(rows, balanced, [&](ItemRange run) {
      first_row_ = task_.row + run.begin;
      strip_.rows = run.size();
      strip_.c = sums_.data() + run.begin * sums_stride_;
      multiply_panel(panel, nullptr, /*finishes=*/false);
    });
    multiply_unpaired(unpaired_work(0, task_.columns), balanced, rows);
    finish_sums();
  }

  UnpairedWork unpaired_work(int64_t first_column, int64_t columns) const {
    return {plan_.shape, blocks_,
            operands_.a, {task_.row, task_.row + task_.rows},
            columns,     sums_.data() + first_column,
            sums_stride_};
  }

  void run_prepacked() {
    const auto& weight = std::get<PackedWeight>(operands_.b);
    strip_.panel_stride = weight.panel_words();
    multiply_checked_panel(weight.panel(task_.panel),
                           task_.next_panel < 0 ? nullptr : weight.panel(task_.next_panel));
  }

  void run_packing_the_panel() {
    const Scratch<Word> panel(plan_.layout.panel_words(plan_.shape.k));
    plan_.kernel->right_packer.pack(panel.data(), width_, strided_block(0), plan_.shape.k, task_.columns);
    multiply_checked_panel(panel.data(), nullptr);
  }

  void run_rescaling_sums() {
    const auto& weight = std::get<PackedWeight>(operands_.b);
    const bool is_safe = can_meet_balanced_values(plan_.shape, strip_);
    strip_.panel_stride = weight.panel_words();
    if (is_safe) multiply_panel(weight.panel(task_.panel), nullptr, /*finishes=*/false);
    for (int64_t column = 0; column < task_.columns; column += width_) {
      const Word* const panel = weight.panel(task_.panel + column / width_);
      const BalancedPanel balanced{reinterpret_cast<const float*>(panel), width_};
      const int64_t columns = std::min(width_, task_.columns - column);
      float* const sums = sums_.data() + column;
      if (is_safe)
        balanced.scale_back(sums, sums_stride_, sums, sums_stride_, task_.rows, columns);
      else
        multiply_unpaired(unpaired_work(column, columns), balanced, {});
    }
    finish_sums();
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
                            low_precision_panel(), plan_.shape.k, kReadAhead);
    finish_sums();
  }

  void run_second_pass() const {
    float* const sums = sums_.data();
    const auto [words, stride] = epilogue_.rounded;
    if (!bytes_after_program_ && !words)
      return epilogue_.run_program(results(), operands_.ldc, sums, sums_stride_, task_.rows, task_.columns);
    if (epilogue_.program)
      epilogue_.run_program(sums, sums_stride_, sums, sums_stride_, task_.rows, task_.columns);
    if (words) return simd_.round_to_bfloat16(words, stride, sums, sums_stride_, task_.rows, task_.columns);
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
  const GemmTask& task_;
  PackedRows* packed_rows_;
  int64_t width_;
  int64_t column_;                 // The task's first column.
  int64_t first_row_ = task_.row;  // The first row of the strip.
  Epilogue epilogue_;
  int64_t sums_stride_;
  Scratch<float> sums_;
  Strip strip_;
  uint8_t* bytes_after_program_ = nullptr;
};

}  // namespace

GemmWorker::GemmWorker(const GemmPlan& plan, int64_t max_rows) : plan_(plan), blocks_(plan) {
  if (plan.kernel->left_packer.pack) packed_rows_.emplace(plan, max_rows);
}

void GemmWorker::run(const GemmOperands& operands, const GemmTask& task) {
  PackedRows* const packed_rows = packed_rows_ ? &*packed_rows_ : nullptr;
  // With a short K, a program is a large part of the work. It then runs on a few rows at a time, while their
  // sums are in L1.
  constexpr int64_t kRowsInL1 = 60;
  const bool is_cut = operands.epilogue && operands.epilogue->program && task.rows > kRowsInL1 &&
                      plan_.strategy == GemmStrategy::prepacked && blocks_.count() == 1 &&
                      plan_.shape.k <= 128;
  if (!is_cut) return TaskRunner(plan_, blocks_, operands, task, packed_rows).run();
  GemmTask part = task;
  for (const int64_t end = task.row + task.rows; part.row < end; part.row += kRowsInL1) {
    part.rows = std::min(kRowsInL1, end - part.row);
    TaskRunner(plan_, blocks_, operands, part, packed_rows).run();
    part.next_panel = -1;
  }
}

}  // namespace taper::detail::cpu
