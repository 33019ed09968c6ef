// The roofline model of this machine: its peak FLOP rates and memory bandwidths, which bound the speed of any
// kernel.
#pragma once

#include "profiler/event_info.h"

namespace taper::detail::profiling {

struct Roofline {
  struct Level {
    int64_t bytes;
    double bandwidth;  // In bytes a second, when a working set of that size is read repeatedly.
  };

  double peak(ComputeType compute_type) const { return flops[static_cast<size_t>(compute_type)]; }
  // Returns the bandwidth of the largest level that is no larger than the working set, so it errs on the fast
  // side.
  double bandwidth(int64_t working_set) const;
  // Lower bounds on a call's time, in microseconds. Computation and memory traffic can overlap.
  double compute_time(const OpCost& cost) const;
  double memory_time(const OpCost& cost) const;
  double least_time(const OpCost& cost) const { return std::max(compute_time(cost), memory_time(cost)); }

  int threads = 0;
  std::array<double, 4> flops = {};  // The peak FLOPs a second, by ComputeType.
  std::vector<Level> levels;         // In order of size. The last level is main memory.
};

// Measures the roofline on first use for each number of threads, which takes about a quarter of a second and
// 256 MiB.
Roofline machine_roofline(int threads);

}  // namespace taper::detail::profiling
