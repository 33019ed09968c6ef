// The inner loops of the group matmul, which multiplies a weight of 4 or 8 bits by an input that is rounded
// to bytes with a scale for each group of kInt4Group values.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/inner_loops/matmul.h"

namespace taper::detail::cpu {

// One group of one row of the input. Its scale is a power of two, and `bias` is 1.5 * 2^23 times that scale.
// The last bit of such a float is worth the scale. So an integer sum that starts at the bits of `bias` is, as
// a float, `bias` plus the scaled sum, and one subtraction both converts and scales it.
struct InputGroup {
  int8_t values[kInt4Group];  // In the order in which the kernel meets the weight's values.
  // Where the sums start: the bits of `bias`, less what the kernel gains by making the weight unsigned.
  int32_t start;
  float bias;  // NaN if the group has a value that cannot be rounded.
};

// The work of one call: C = epilogue(A * B), for any number of rows and for one panel of B.
struct GroupStrip {
  int64_t rows;
  int64_t groups;
  // [tiles, groups, tile_rows]. The rows that pad the last tile must be readable.
  const InputGroup* a;
  int64_t tile_rows;
  LowPrecisionPanel b;
  const Int4Levels* levels;  // For an int4 weight.
  TileEpilogue epilogue;
  float* sums;  // Room for the rows of all tiles, which are max_panel_width apart. It may be C.
  float* c;
  int64_t ldc;
};

struct GroupMatmulLoops {
  // Returns the height of the tiles for an input of that many rows, and panels of that width.
  int64_t (*group_tile_rows)(int64_t rows, int64_t width);
  // Rounds one row as fake_quantize_groups does, for a weight of that format. `factors` may be null. The
  // results lie `stride` groups apart.
  void (*quantize_groups)(InputGroup* out, int64_t stride, const float* in, const float* factors,
                          int64_t groups, NumberFormat weight);
  void (*multiply_groups)(const GroupStrip&);
};

}  // namespace taper::detail::cpu
