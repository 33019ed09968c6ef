// The machine and its limits, as Linux reports them.
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "base/platform/cgroups_linux.h"
#include "base/platform/host.h"
#include "base/platform/topology_linux.h"

namespace taper::detail::platform {

int usable_cpus() {
  cpu_set_t mask;
  const bool has_mask = sched_getaffinity(0, sizeof mask, &mask) == 0;
  const int64_t cpus = has_mask ? CPU_COUNT(&mask) : std::thread::hardware_concurrency();
  return static_cast<int>(std::max<int64_t>(std::min(cpus, own_cgroup_cpu_limit()), 1));
}

int usable_cores() {
  const int cores = count_cores(kSystemDevices, allowed_cpus());
  return cores > 0 ? std::min(cores, usable_cpus()) : usable_cpus();
}

std::string cpu_affinity_mask() {
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  return {reinterpret_cast<const char*>(&mask), sizeof mask};
}

int64_t usable_memory() {
  const int64_t limit = own_cgroup_memory_limit();
  struct sysinfo host{};
  if (sysinfo(&host) != 0) return limit;
  return std::min(static_cast<int64_t>((host.totalram + host.totalswap) * host.mem_unit), limit);
}

int64_t reported_l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 0);
#else
  return 0;
#endif
}

ArmFeatures arm_features() {
#ifdef __aarch64__
  return {.dot_product = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0,
          .i8mm = (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0,
          .bf16 = (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0};
#else
  return {};
#endif
}

bool enable_matrix_units() {
#ifdef __x86_64__
  // The headers of kernels before 5.16 lack these numbers.
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

}  // namespace taper::detail::platform
