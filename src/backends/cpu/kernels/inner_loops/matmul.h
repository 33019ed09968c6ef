// The inner loops of matrix multiplication: the table of micro-kernels, and the loops that serve it.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/inner_loops/micro_kernel.h"
#include "backends/cpu/kernels/inner_loops/paired.h"
#include "core/fused/quant_params.h"

namespace taper::detail::cpu {

// How many bytes ahead of its reads a loop prefetches a weight that it reads straight through.
inline constexpr intptr_t kReadAhead = 4096;

// One panel of a low-precision weight, which is widened to float32 when it meets a float32 input.
struct LowPrecisionPanel {
  NumberFormat format;
  const Word* data;  // [K / values_per_word, width]
  int64_t width;
  int64_t columns;
  const float* column_scales;  // Null, or a factor for each column.
  // An int4 weight has these instead: a panel of bfloat16 factors, with a row for each kInt4Group rows.
  const Word* group_scales;
};

// C = start + A * B in float64, for one tile. The rows of B are padded to a whole number of vectors.
struct DoubleTile {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const double* a;
  int64_t a_row_stride;
  int64_t a_column_stride;
  const double* b;
  const double* start;  // Null stands for zeros.
  int64_t start_stride;
  double* c;
  int64_t ldc;
};

// C = start + A * B in float64, for one tile of the paired kernel. A whole tile of A and of the headers must
// be readable, however few rows are stored.
struct PairedDoubleTile {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const double* a;
  int64_t chunk_stride;
  const BalancedRow<double>* row_headers;
  const double* panel;  // It is as wide as the plain tile.
  const double* start;  // Null stands for zeros.
  int64_t start_stride;
  double* c;
  int64_t ldc;
};

struct PairedDoubleLoops {
  int64_t tile_rows;
  // Writes one row of a packed A, and returns its header.
  BalancedRow<double> (*balance_row)(double* out, int64_t chunk_stride, const double* in, int64_t depth);
  void (*balance_panel)(double* panel, int64_t depth);
  void (*multiply)(const PairedDoubleTile&);
};

struct MatmulLoops {
  // Returns the default micro-kernel for an A of that format. It is null if this CPU has none, as most have
  // none for bfloat16.
  const MicroKernel* default_micro_kernel(NumberFormat left) const {
    for (const MicroKernel& kernel : micro_kernels) {
      if (kernel.left == left && kernel.is_default() && kernel.runs_on(cpu_features)) return &kernel;
    }
    return nullptr;
  }

  // Returns the paired float32 micro-kernel, or null if it would not be faster on this CPU.
  const MicroKernel* paired_micro_kernel() const {
    for (const MicroKernel& kernel : micro_kernels) {
      if (kernel.is_paired && kernel.runs_on(cpu_features)) return &kernel;
    }
    return nullptr;
  }

  // All the rows of this instruction set's table, in order of preference. `cpu_features` says which can run.
  std::span<const MicroKernel> micro_kernels;
  CpuFeatures cpu_features;
  // The columns in the tile of every default micro-kernel.
  int64_t max_panel_width;

  // The second half of the paired kernel's right packer, for a panel whose values are in place after its
  // header.
  void (*balance_panel)(Word* panel, int64_t depth);

  // out[j] = dot(a, b + j * ldb) for j below `count`, where each vector has `length` values.
  void (*dot_products)(float* out, int64_t count, const float* a, const float* b, int64_t ldb,
                       int64_t length);

  // Writes rows [first, first + count) of the panel as scaled floats. Both numbers must fall on whole words,
  // or for int4 on whole groups.
  void (*widen)(float* out, const LowPrecisionPanel&, int64_t first, int64_t count);
  // Multiplies a few rows of A by the whole panel, which it widens in registers. The rows of `out` are as
  // wide as the panel. For each word that it reads, it prefetches the one that lies `ahead` bytes further.
  void (*multiply_widening)(float* out, const float* a, int64_t lda, int64_t rows, const LowPrecisionPanel&,
                            int64_t depth, intptr_t ahead);

  // Writes the transpose of rows [first, first + count) of the panel as scaled floats, with a row of `width`
  // floats for each column, padded with zeros. The panel may be of float32 too. `first` must be a whole
  // number of vectors and of words, and `count` at most `width`, which is a panel's. `levels` is for int4.
  void (*widen_transposed)(float* out, int64_t width, const LowPrecisionPanel&, const Int4Levels& levels,
                           int64_t first, int64_t count);

  // These two make the operands of the bfloat16 micro-kernel, and are null where the CPU cannot run that.
  //
  // Rounds rows of floats to bfloat16, and pads each row's last word with 0. Subnormal values may become 0,
  // as they would in the kernel.
  void (*round_to_bfloat16)(Word* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows,
                            int64_t columns);
  // Rounds two rows of whole vectors, and writes a word for each column. A null second row stands for zeros.
  void (*interleave_as_bfloat16)(Word* out, const float* first, const float* second, int64_t count);

  TileShape double_tile;
  void (*multiply_doubles)(const DoubleTile&);
  PairedDoubleLoops paired_doubles;  // Its functions are null where they would not be faster.
};

}  // namespace taper::detail::cpu
