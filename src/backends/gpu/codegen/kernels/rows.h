// Kernels in which some threads of a block, the row's lanes, share a row. They meet only in shared memory and
// at barriers, so nothing depends on the width of a warp.
#pragma once

#include "backends/gpu/codegen/kernel.h"

namespace taper::detail::gpu {

// A body has `row`, `lane`, `lanes`, `is_active` and the offsets x_row. Every thread must reach every
// barrier, so one past the last row has the last row's offsets, and no columns.
//   FOR_COLUMNS { COLUMN(column) ... }   this lane's columns, with the offsets x_column
//   FOLD(x, f)                           makes every lane's x the f(a, b) of all of them
//   FOLD_PLACES(x, place, BEATS)         the same for the x that BEATS(x, place, other, other place) all
//   others shared_of(n)                         where lane n keeps its value in the arrays `shared` and
//   `shared_places`
struct Rows {
  // The first operand of each says which way memory runs. A lane gets at least `share` columns.
  Rows(Space rows, Space columns, int64_t share = 4);

  int64_t blocks() const { return ceil_div(rows.count() * lanes, kThreads); }
  // Cuts each row into parts, if there is too little work for the device or too much for a lane. A body then
  // has `part`.
  void cut(const Gpu& gpu);
  void launch(Kernel& kernel, std::string_view body) const;

  Space rows, columns;
  bool is_across;  // Neighbouring threads take neighbouring rows.
  int64_t lanes, parts = 1;
};

// Of those tensors, which have one rank and the same sizes but along `dim`. The first gives the length.
Rows lines_of(std::initializer_list<std::pair<const char*, Tensor>> tensors, int64_t dim, int64_t share = 4);

}  // namespace taper::detail::gpu
