#include "base/machine.h"

#include <sched.h>
#include <sys/auxv.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <limits>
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

DotProducts dot_products([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::avx512)
    return {__builtin_cpu_supports("avx512vnni") != 0, __builtin_cpu_supports("avx512bf16") != 0};
  if (isa == Isa::avx2) return {__builtin_cpu_supports("avxvnni") != 0};
#elif defined(__aarch64__)
  if (isa == Isa::neon) return {(getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0};
#endif
  return {};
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

namespace {

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

// The lowest of what `read` finds in `group` and its ancestors. It gives 0 or less where there is no limit.
int64_t tightest(const std::string& root, std::string group, int64_t (*read)(const std::string& folder)) {
  for (int64_t limit = kNoLimit;; group.resize(group.rfind('/'))) {
    if (const int64_t own = read(root + group); own > 0) limit = std::min(limit, own);
    if (group.find('/') == std::string::npos) return limit;
  }
}

// The same for this process, in the unified tree and in the controller's own.
int64_t own_cgroup_limit(const std::string& controller,
                         int64_t (*find)(const std::string&, const std::string&)) {
  int64_t limit = kNoLimit;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, names, group;
       std::getline(groups, id, ':') && std::getline(groups, names, ':') && std::getline(groups, group);) {
    if (names.empty() || ("," + names + ",").find("," + controller + ",") != std::string::npos)
      limit = std::min(limit, find("/sys/fs/cgroup" + (names.empty() ? "" : "/" + controller), group));
  }
  return limit;
}

}  // namespace

int64_t cgroup_cpu_limit(const std::string& root, const std::string& group) {
  return tightest(root, group, [](const std::string& folder) {
    int64_t quota = 0;
    int64_t period = 0;
    if (std::ifstream unified(folder + "/cpu.max"); unified) {
      unified >> quota >> period;  // "max" reads as 0.
    } else {
      std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
      std::ifstream(folder + "/cpu.cfs_period_us") >> period;
    }
    return period > 0 ? ceil_div(quota, period) : 0;
  });
}

int64_t cgroup_memory_limit(const std::string& root, const std::string& group) {
  return tightest(root, group, [](const std::string& folder) {
    int64_t bytes = 0;
    for (const char* name : {"/memory.max", "/memory.limit_in_bytes"}) std::ifstream(folder + name) >> bytes;
    return bytes;
  });
}

int usable_cpus() {
  cpu_set_t mask;
  const int64_t cpus =
      sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : std::thread::hardware_concurrency();
  return static_cast<int>(std::max<int64_t>(std::min(cpus, own_cgroup_limit("cpu", cgroup_cpu_limit)), 1));
}

int64_t usable_memory() {
  struct sysinfo host{};
  const int64_t bytes =
      sysinfo(&host) == 0 ? static_cast<int64_t>((host.totalram + host.totalswap) * host.mem_unit) : kNoLimit;
  return std::min(bytes, own_cgroup_limit("memory", cgroup_memory_limit));
}

}  // namespace taper::detail
