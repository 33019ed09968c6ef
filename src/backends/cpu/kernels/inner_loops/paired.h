// The operands of the paired micro-kernel.
//
// Winograd's inner product (1968) gets two terms from one multiplication and two additions:
//
//   a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1
//
// The last two products belong to a row of A alone and to a column of B alone, so the packers sum them once.
// The kernel pairs two of every three steps along K. That fills the two FMA units and the two adders of a
// CPU that has both, which then does three terms in the time of two.
//
// Adding a value of A to a value of B rounds away the smaller one. So the packers balance the operands: they
// scale each row and column by a power of two, to about the same root mean square (Brent, 1970). The error is
// then relative to the length of the row times the length of the column. The plain kernel's error is relative
// to the sum of the terms' magnitudes, which is much less if the row's large values all meet small values of
// the column. So a row may take the paired kernel only if it has more large values than the column has small
// ones, by a margin. docs/limits.md states the rule.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/inner_loops/micro_kernel.h"

namespace taper::detail::cpu {

// The packed A has this many values of each row together. It is a multiple of the kernel's step of 6, and of
// every vector's length.
inline constexpr int64_t kPairedChunk = 48;

// The header of a balanced row of A.
template <class T>
struct BalancedRow {
  T scale;         // It undoes the balancing, and is 0 for a row of zeros.
  T term;          // The sum of the row's own products.
  T large_values;  // Negative if the row must take the plain kernel with any column.
};

// The header of a balanced panel of B is three rows of the panel's width, which come before its values.
inline constexpr int64_t kBalancedPanelRows = 3;
// As in BalancedRow. A column that cannot be balanced keeps its values, and has a scale of 1.
inline constexpr int64_t kColumnScales = 0;
inline constexpr int64_t kColumnTerms = 1;
// The fewest large values that a row of A must have. It is the same for all columns of the panel.
inline constexpr int64_t kLargeValuesNeeded = 2;

// Whether a weight of these sizes should be balanced when it is packed. Balancing a row of A on each call
// must be repaid by the columns that it meets, and the longer epilogue by K.
inline bool repays_balancing_rows(int64_t k, int64_t n) {
  // Each thread packs dozens of whole rows, which a longer K would make too large.
  constexpr int64_t kMaxDepth = 1 << 15;
  return k >= 64 && k <= kMaxDepth && n >= 96 && k * n > int64_t{128} * 128;
}

// Whether the paired kernel is faster even if B too must be balanced on each call.
inline bool repays_balancing_both(const GemmShape& shape) {
  return shape.m >= 96 && repays_balancing_rows(shape.k, shape.n);
}

}  // namespace taper::detail::cpu
