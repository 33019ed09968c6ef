// One thread's packed copy of a block of A's rows, for a micro-kernel that has a left packer. The copy serves
// every panel that those rows meet.
#pragma once

#include <algorithm>
#include <span>

#include "backends/cpu/kernels/matmul/gemm_tasks.h"
#include "backends/cpu/kernels/matmul/unpaired.h"

namespace taper::detail::cpu {

class PackedRows {
 public:
  PackedRows(const GemmPlan& plan, int64_t max_rows)
      : shape_(plan.shape),
        kernel_(*plan.kernel),
        // With an odd number of rows, the chunks of one row spread over the sets of the cache.
        chunk_stride_((max_rows | 1) * kernel_.tile.depth),
        words_(ceil_div(shape_.k, kernel_.tile.depth) * chunk_stride_ +
               kernel_.tile.rows * kernel_.tile.depth),
        headers_(max_rows * kernel_.left_packer.header_words) {}

  // Packs the task's block of rows, unless the last task had the same one.
  void pack(const GemmTask& task, const LeftMatrix& a) {
    if (task.item == item_ && task.block.begin == first_row_) return;
    item_ = task.item;
    first_row_ = task.block.begin;
    const Segment whole{0, shape_.k};
    Strip rows{};
    rows.rows = task.block.size();
    rows.segments = shape_.segments.empty() ? std::span(&whole, 1) : shape_.segments;
    select_rows(rows, shape_, a, first_row_);
    kernel_.left_packer.pack({words_.data(), chunk_stride_, headers_.data()}, rows);
    if (!kernel_.is_paired) return;
    const std::span headers(reinterpret_cast<const BalancedRow<float>*>(headers_.data()), rows.rows);
    most_uneven_ = std::ranges::min(headers, {}, &BalancedRow<float>::large_values);
  }

  // Makes `strip` read the copy from that row of A on, and one block of K.
  void select(Strip& strip, int64_t row, int64_t first_k, int64_t length) {
    const int64_t chunk = kernel_.tile.depth;
    segment_ = {0, length};
    strip.a = words_.data() + first_k / chunk * chunk_stride_ + (row - first_row_) * chunk;
    strip.lda = chunk;
    strip.row_offsets = nullptr;
    strip.segments = {&segment_, 1};
    strip.chunk_stride = chunk_stride_;
    strip.row_headers = headers_.data() + (row - first_row_) * kernel_.left_packer.header_words;
  }

  // These two are for the paired kernel.
  bool all_pair_with(const BalancedPanel& panel) const { return panel.pairs_with(most_uneven_); }
  std::span<const BalancedRow<float>> balanced_rows(const GemmTask& task) const {
    const auto* first =
        reinterpret_cast<const BalancedRow<float>*>(headers_.data()) + (task.row - first_row_);
    return {first, first + task.rows};
  }

 private:
  const GemmShape& shape_;
  const MicroKernel& kernel_;
  int64_t chunk_stride_;
  Scratch<Word> words_;
  Scratch<Word> headers_;
  int64_t item_ = -1;
  int64_t first_row_ = -1;
  Segment segment_{};
  BalancedRow<float> most_uneven_{};
};

}  // namespace taper::detail::cpu
