// Support for kernels that work row by row, such as reductions, norms and scans. Several threads of a block,
// called the row's lanes, share each row. They communicate only through shared memory and barriers, so no
// code depends on the size of a warp.
#pragma once

#include "backends/gpu/codegen/kernel.h"

namespace taper::detail::gpu {

// Assigns rows to blocks and columns to lanes, and launches a body that can use these names:
//
//   row, lane, lanes             this thread's row, its index among the row's lanes, and their number
//   x_row                        the offset of the row in each operand x
//   is_active                    false for a thread beyond the last row
//   part                         which part of the row this block has, after split_rows()
//   FOR_COLUMNS { ... }          loops over this lane's columns, with the variable `column`
//   COLUMN(column)               declares x_column, the column's offset in each operand x
//   FOLD(x, f)                   reduces x over the lanes with f(a, b), and gives every lane the result
//   FOLD_PLACES(x, i, BEATS)     like FOLD for an argmax. BEATS(x, i, y, j) is true if x at index i beats y
//   at j shared_of(n)                 lane n's index in the shared arrays `shared` (of T) and `shared_places`
//   (of I)
//
// Every thread must reach every barrier, so a thread that is not active must not return before the last one.
// It gets the last row's offsets, and no columns.
struct RowSchedule {
  // The first operand of each space is the one whose accesses are coalesced. A row gets enough lanes, up to a
  // block, that each has at most `columns_per_lane` columns.
  RowSchedule(Space rows, Space columns, int64_t columns_per_lane = 4);

  // The number of blocks for each part.
  int64_t blocks() const { return ceil_div(rows.count() * lanes, kThreads); }
  // Splits each row into parts for separate blocks, if there are too few rows to fill the device or too many
  // columns for a lane. The caller must then combine the parts' results.
  void split_rows(const Gpu& gpu);
  void launch(Kernel& kernel, std::string_view body) const;

  Space rows;
  Space columns;
  // True if rows are closer together in memory than columns. Adjacent threads then take adjacent rows.
  bool is_across;
  int64_t lanes;  // A power of two.
  int64_t parts = 1;
};

// Returns the schedule whose rows run along dimension `dim` of these named tensors. They must have the same
// rank, and the same sizes in the other dimensions. The first tensor gives the rows' length.
RowSchedule rows_along(std::initializer_list<std::pair<const char*, Tensor>> tensors, int64_t dim,
                       int64_t columns_per_lane = 4);

}  // namespace taper::detail::gpu
