// What the masks of attention hide, and the masks' values as floats.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/attention/attention.h"
#include "base/memory.h"

namespace taper::detail::cpu {

// The masks hide all keys outside [begin, end) from a query.
struct VisibleKeys {
  int64_t begin;
  int64_t end;
  bool is_unmasked;  // Whether the masks leave all the scores inside that range as they are.
};

// Heads mostly share their masks, so this remembers what it found in each query's row.
class MaskScanner {
 public:
  explicit MaskScanner(const Attention& a);

  // Whether all queries of a head see the same keys.
  bool is_same_for_all_queries() const;
  // It returns a reference, as copying a value that was just written field by field stalls the CPU.
  const VisibleKeys& find_visible(int64_t batch, int64_t head, int64_t query);

 private:
  struct ScannedRow {
    const std::byte* row;
    VisibleKeys visible;
  };

  const Attention& a_;
  const Operand* scanned_mask_;  // Null if scanning tells nothing.
  Scratch<ScannedRow> scanned_;  // One for each query.
};

// Writes `count` values of a row of a mask, from `key` on. A bool becomes `if_true` or `if_false`.
void read_mask_row(float* out, const Operand& mask, const std::byte* row, int64_t key, int64_t count,
                   float if_true, float if_false);

}  // namespace taper::detail::cpu
