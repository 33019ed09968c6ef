// How fast this machine can multiply and read, which no kernel can beat.
#pragma once

#include "profiler/site.h"

namespace taper::detail::profiling {

struct Ceilings {
  struct Level {
    int64_t bytes;
    double bandwidth;  // In bytes a second, when so many are read over and over.
  };

  double peak(Arithmetic arithmetic) const { return flops[static_cast<size_t>(arithmetic)]; }
  double bandwidth(int64_t working_set) const;
  // In microseconds. A kernel can do both at once.
  double compute_time(const Work& work) const;
  double memory_time(const Work& work) const;
  double least_time(const Work& work) const { return std::max(compute_time(work), memory_time(work)); }

  int threads = 0;
  std::array<double, 4> flops = {};  // A second, by Arithmetic.
  std::vector<Level> levels;         // Smallest first. The last is main memory.
};

// It measures on first use with that many threads, which takes about a quarter of a second and 256 MiB.
Ceilings machine_ceilings(int threads);

}  // namespace taper::detail::profiling
