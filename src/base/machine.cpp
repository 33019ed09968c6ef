#include "base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "base/numbers.h"

namespace taper::detail {

std::string to_string(Isa isa) {
  return std::array{"baseline", "avx2", "avx512", "neon"}[static_cast<size_t>(isa)];
}

std::vector<Isa> available_isas() {
  std::vector<Isa> isas{Isa::baseline};
#ifdef __x86_64__
  check(__builtin_cpu_supports("sse4.2"), "this CPU lacks SSE4.2, which Taper needs");
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2"))
    return isas;
  isas.push_back(Isa::avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    isas.push_back(Isa::avx512);
  }
#elif defined(__aarch64__)
  isas.push_back(Isa::neon);
#endif
  return isas;
}

Isa active_isa() {
  static const Isa active = [] {
    const std::vector<Isa> isas = available_isas();
    const char* wanted = std::getenv("TAPER_ISA");
    if (!wanted || *wanted == '\0') return isas.back();
    for (Isa isa : isas) {
      if (to_string(isa) == wanted) return isa;
    }
    fail("TAPER_ISA is '{}', but this machine has only: {}", wanted, join(isas));
  }();
  return active;
}

int64_t l2_cache_bytes() {
  static const int64_t bytes = [] {
#ifdef _SC_LEVEL2_CACHE_SIZE
    if (const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE); reported > 0) return reported;
#endif
    return int64_t{512} << 10;
  }();
  return bytes;
}

int cgroup_cpu_limit(const std::string& root, std::string group) {
  int limit = 0;
  for (;;) {
    const std::string folder = root + group;
    int64_t quota = 0;
    int64_t period = 0;
    if (std::ifstream unified(folder + "/cpu.max"); unified) {
      unified >> quota >> period;  // "max" reads as 0.
    } else {
      std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
      std::ifstream(folder + "/cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) {
      const auto cpus = static_cast<int>(std::min<int64_t>(ceil_div(quota, period), CPU_SETSIZE));
      limit = limit == 0 ? cpus : std::min(limit, cpus);
    }
    const size_t slash = group.rfind('/');
    if (slash == std::string::npos) return limit;
    group.resize(slash);
  }
}

int usable_cpus() {
  cpu_set_t mask;
  int cpus = sched_getaffinity(0, sizeof mask, &mask) == 0
                 ? CPU_COUNT(&mask)
                 : static_cast<int>(std::thread::hardware_concurrency());
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // id:controllers:path
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":cpu,") == std::string::npos && line.find("cpu:") == std::string::npos)
      continue;
    const std::string group = line.substr(line.find(':', line.find(':') + 1) + 1);
    const int limit = cgroup_cpu_limit(unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu", group);
    if (limit > 0) cpus = std::min(cpus, limit);
  }
  return std::max(cpus, 1);
}

}  // namespace taper::detail
