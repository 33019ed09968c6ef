// How the matmul driver cuts its work: K into blocks, and C into tasks that threads share.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/memory.h"

namespace taper::detail::cpu {

// K cut into blocks of equal length, each of which is a list of segments.
class DepthBlocks {
 public:
  explicit DepthBlocks(const GemmPlan& plan);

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

  int64_t max_count_;
  int64_t count_ = 0;
  Scratch<Segment> segments_;
  Scratch<Start> starts_;
};

// Makes `strip` read A in place, from that row on.
inline void select_rows(Strip& strip, const GemmShape& shape, const LeftMatrix& a, int64_t row) {
  strip.a = a.data + (shape.row_offsets ? 0 : row * a.stride);
  strip.lda = a.stride;
  strip.row_offsets = shape.row_offsets ? shape.row_offsets + row : nullptr;
}

// Some rows of one panel of C, or of several panels if the plan joins them.
struct GemmTask {
  int64_t item;
  ItemRange block;  // The block of rows that the task's rows lie in.
  int64_t row;
  int64_t rows;
  int64_t panel;
  int64_t columns;
  int64_t next_panel;  // The panel that this thread probably takes next, or -1.
};

// Numbers the work so that threads can share it. The rows are cut into even blocks, and a unit is one panel
// of one block, or one half of that.
//
// A sweep is one pass down the rows of A. Units are ordered by sweep, block, panel and half. With
// items_then_rows each item has its own sweep. With rows_then_items there is one sweep, which has the panels
// of all items. A thread's range is then a run of panels in one block, or a few whole blocks. So the number
// of blocks decides how the threads divide C in both dimensions. No result depends on it.
class WorkUnits {
 public:
  WorkUnits(const Context& context, const GemmPlan& plan);

  int64_t count() const { return plan_.shape.batch * blocks_ * panel_groups_ * halves_; }
  // The cost of a unit, for Context::share().
  int64_t cost() const { return cost_; }
  int64_t max_block_rows() const { return ceil_div(plan_.shape.m, blocks_); }

  // Returns the largest task at the front of `units`, and removes it from there.
  GemmTask take_task(ItemRange& units) const;

 private:
  void choose_blocks(int64_t threads);

  const GemmPlan& plan_;
  int64_t panels_;  // In one item.
  // With very few rows, a unit may be a group of the panels that the kernel takes at once.
  int64_t panels_in_group_ = 1;
  int64_t whole_groups_ = 0;
  int64_t panel_groups_;
  int64_t items_in_sweep_;
  int64_t blocks_;
  int64_t halves_ = 1;
  int64_t cost_;
};

}  // namespace taper::detail::cpu
