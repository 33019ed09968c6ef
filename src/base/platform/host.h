// What the operating system reports about the machine, and how much of the machine this process may use.
#pragma once

#include <cstdint>
#include <string>

namespace taper::detail::platform {

// The number of CPUs that the affinity mask and the container's quota leave to this process. At least 1.
int usable_cpus();

// The same in whole cores: the hardware threads of one core count as one.
int usable_cores();

// The affinity mask as opaque bytes. Two processes on one host get equal bytes if they run on the same CPUs.
std::string cpu_affinity_mask();

// The bytes of memory and swap, or the container's limit if that is lower.
int64_t usable_memory();

// The size of one core's L2 cache, or 0 if the system does not report it.
int64_t reported_l2_cache_bytes();

// An x86 program can ask the CPU about its features, but an Arm program must ask the system. All are false on
// other CPUs.
struct ArmFeatures {
  bool dot_product = false;
  bool i8mm = false;
  bool bf16 = false;
};
ArmFeatures arm_features();

// Lets the process use the matrix units that its CPU has, and returns whether the system agrees. With AMX,
// Linux then refuses signal stacks that are too small for the registers, so ask only when there is work.
bool enable_matrix_units();

}  // namespace taper::detail::platform
