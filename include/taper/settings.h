// Settings of the whole process.
#pragma once

#include <cstdint>

namespace taper {

// Such as "0.1.0".
const char* version();

// The default is TAPER_NUM_THREADS, or else what the affinity mask and the cgroup quota allow.
int get_num_threads();
void set_num_threads(int count);

// Seeds the generator that random operators use when they are given none.
void manual_seed(uint64_t seed);

}  // namespace taper
