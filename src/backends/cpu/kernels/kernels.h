// The table of inner loops. The simd/ folder is compiled once for each instruction set, and fills one such
// table for each. Everything above the inner loops (strides, blocking, threads) is compiled once, and calls
// them through kernels(). The headers in inner_loops/ describe the table's parts.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/inner_loops/attention.h"
#include "backends/cpu/kernels/inner_loops/convolution.h"
#include "backends/cpu/kernels/inner_loops/group_matmul.h"
#include "backends/cpu/kernels/inner_loops/matmul.h"
#include "backends/cpu/kernels/inner_loops/quantization.h"
#include "backends/cpu/kernels/inner_loops/rows.h"
#include "backends/cpu/kernels/inner_loops/training.h"
#include "base/machine.h"

namespace taper::detail::cpu {

// Loops with which the profiler measures the machine's limits.
struct ProbeLoops {
  // Runs multiply-adds on registers alone, and returns how many floating-point operations it made.
  double (*multiply_in_registers)(int64_t iterations);
  // Reads the whole vectors among `count` values.
  void (*read_through)(const float* in, int64_t count);
};

struct Kernels : RowLoops,
                 MatmulLoops,
                 GroupMatmulLoops,
                 AttentionLoops,
                 ConvolutionLoops,
                 QuantizationLoops,
                 TrainingLoops,
                 ProbeLoops {
  int64_t lanes;  // The floats in a vector.
};

// Returns the table of an instruction set that this CPU has, as it would be on a CPU with those features.
Kernels kernels_for(Isa isa, const CpuFeatures& cpu_features);
// Returns the table of the active instruction set.
const Kernels& kernels();

}  // namespace taper::detail::cpu
