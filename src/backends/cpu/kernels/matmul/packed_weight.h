// The right side of a matmul, packed into the panels that a micro-kernel reads.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/kernels.h"
#include "base/context.h"
#include "base/numbers.h"

namespace taper::detail::cpu {

// How a K by N matrix is packed. Its columns are cut into panels, which follow each other in memory. The last
// panel is padded with columns of zeros.
struct PanelLayout {
  // Returns the words in one panel of a matrix whose columns have `depth` words.
  int64_t panel_words(int64_t depth) const { return (header_words + depth) * width; }
  // A plain panel is [depth, width] and nothing else.
  bool is_plain() const { return header_words == 0; }
  bool operator==(const PanelLayout&) const = default;

  NumberFormat format;
  int64_t width;  // The columns in a panel.
  // The rows that the micro-kernel's right packer puts before the values.
  int64_t header_words = 0;
};

// Returns the layout in which `kernel` reads a matrix of `n` columns.
PanelLayout panel_layout(const MicroKernel& kernel, int64_t n);

// Returns the layout in which a weight of `n` columns is stored. A `balanced` one is for the paired kernel. A
// .taper file holds weights in these layouts, so a change to them needs a new kOptimizerRevision, and
// unpack_words must still read the old ones.
PanelLayout weight_layout(NumberFormat format, int64_t n, bool balanced = false);

// Returns the width of the default micro-kernels' panels for `n` columns.
int64_t panel_width(int64_t n);

// A view of a packed matrix. It does not own the memory.
struct PackedWeight {
  int64_t panel_words() const { return layout.panel_words(depth); }
  const Word* panel(int64_t index) const { return data + index * panel_words(); }

  const Word* data;
  PanelLayout layout;
  int64_t depth;  // The words in a column.
  // A low-precision weight may have a factor for each column. They are indexed as the epilogue's columns are.
  const float* column_scales = nullptr;
  // An int4 weight has a bfloat16 factor for each kInt4Group values of a column, in panels of the same width.
  const Word* group_scales = nullptr;
};

// Returns a view of what pack_weight() wrote for a matrix of `k` words by `n` columns.
inline PackedWeight packed_weight(const void* data, NumberFormat format, int64_t k, int64_t n) {
  return {as_words(data), weight_layout(format, n), k};
}

// Packs `b`, of `k` words by `n` columns, in weight_layout().
//
// In a float32 column that also has ordinary numbers, subnormal values become 0. They slow a multiplication a
// hundredfold on some CPUs, and add nothing to its sum. Other formats are copied exactly.
PackedWeight pack_weight(const Context& context, Word* out, const StridedMatrix& b, int64_t k, int64_t n,
                         bool balanced = false);

// Counts the panels in which pack_weight() has met subnormal values, in the whole process. While the count
// stands still, packing has changed no value, and a caller who cares need not search the weights.
uint64_t panels_with_subnormals();

// Packs `b` with the right packer of `kernel`, in panel_layout(), and changes no value.
PackedWeight pack_for_kernel(const Context& context, Word* out, const MicroKernel& kernel,
                             const StridedMatrix& b, int64_t k, int64_t n);

}  // namespace taper::detail::cpu
