// Settings of the whole process.
#pragma once

#include <cstdint>

namespace taper {

// Returns the library's version, such as "0.1.0".
const char* version();

// Returns the number of threads that the process computes with. The default is TAPER_NUM_THREADS, or else the
// number of cores that the affinity mask and the cgroup quota allow.
int get_num_threads();

// Sets the number of threads that the process computes with.
void set_num_threads(int count);

// Seeds the generator that random operators use when they are given none.
void manual_seed(uint64_t seed);

}  // namespace taper
