// The rows that meet a balanced panel, but may not take the paired kernel. The default kernel gives them the
// sums that it would give with a plain panel.
#pragma once

#include <span>

#include "backends/cpu/kernels/matmul/gemm_tasks.h"

namespace taper::detail::cpu {

// A view of one panel with its header.
struct BalancedPanel {
  bool pairs_with(const BalancedRow<float>& row) const {
    return row.large_values >= data[kLargeValuesNeeded * width];
  }
  const float* values() const { return data + kBalancedPanelRows * width; }
  // Multiplies each column of a matrix by that column's scale. `out` may be `in`.
  void scale_back(float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows, int64_t columns) const;

  const float* data;
  int64_t width;
};

// Calls `run` on runs of rows that together hold all those that pair with the panel. A run includes a gap of
// a few other rows, as that costs less than short tiles do.
void for_paired_runs(std::span<const BalancedRow<float>> rows, const BalancedPanel& panel,
                     FunctionRef<void(ItemRange)> run);

struct UnpairedWork {
  const GemmShape& shape;
  const DepthBlocks& blocks;
  LeftMatrix a;
  ItemRange rows;
  int64_t columns;
  float* sums;  // It has a row for each of `rows`.
  int64_t sums_stride;
};

// Writes the sums of the rows whose headers do not pair with the panel, or of all rows if there are no
// headers.
void multiply_unpaired(const UnpairedWork& work, const BalancedPanel& panel,
                       std::span<const BalancedRow<float>> headers);

// Whether the strip's rows, which have one segment, are too small to overflow with the values of a balanced
// panel. Scaling the sums back then gives what a plain panel would.
bool can_meet_balanced_values(const GemmShape& shape, const Strip& strip);

}  // namespace taper::detail::cpu
