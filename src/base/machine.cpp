#include "base/machine.h"

#include <sched.h>
#include <sys/auxv.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <memory>
#include <thread>

#include "base/numbers.h"
#include "base/optional_parts.h"

namespace taper::detail {

std::string to_string(Isa isa) {
  return std::array{"baseline", "avx2", "avx512", "neon"}[static_cast<size_t>(isa)];
}

namespace {

std::vector<Isa> isas_of_cpu() {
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

}  // namespace

std::vector<Isa> available_isas() {
  std::vector<Isa> isas = isas_of_cpu();
  const Isa best = isas.back();
  std::erase_if(isas, [](Isa isa) {
    return !std::array{kHasBaseline, kHasAvx2, kHasAvx512, kHasNeon}[static_cast<size_t>(isa)];
  });
  check(!isas.empty(), "this CPU's best instruction set is {}, and this build of Taper has only later ones",
        best);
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

// Empty if there is no such file. Streams would bring the locales, half a megabyte, into a static executable.
std::string text_of(const std::string& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
  std::string text;
  for (int c = 0; file && (c = std::fgetc(file.get())) != EOF;) text += static_cast<char>(c);
  return text;
}

// "max" reads as 0.
int64_t number_in(const std::string& text) { return std::strtoll(text.c_str(), nullptr, 10); }

// What comes before the next `end`, which is dropped with it.
std::string take_field(std::string& text, char end) {
  std::string field = text.substr(0, text.find(end));
  text.erase(0, field.size() + 1);
  return field;
}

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
  for (std::string lines = text_of("/proc/self/cgroup"); !lines.empty();) {
    std::string group = take_field(lines, '\n');
    const std::string names = (take_field(group, ':'), take_field(group, ':'));
    if (names.empty() || ("," + names + ",").find("," + controller + ",") != std::string::npos)
      limit = std::min(limit, find("/sys/fs/cgroup" + (names.empty() ? "" : "/" + controller), group));
  }
  return limit;
}

}  // namespace

int64_t cgroup_cpu_limit(const std::string& root, const std::string& group) {
  return tightest(root, group, [](const std::string& folder) {
    std::string both = text_of(folder + "/cpu.max");
    if (both.empty())
      both = text_of(folder + "/cpu.cfs_quota_us") + " " + text_of(folder + "/cpu.cfs_period_us");
    const int64_t quota = number_in(take_field(both, ' '));
    const int64_t period = number_in(both);
    return period > 0 ? ceil_div(quota, period) : 0;
  });
}

int64_t cgroup_memory_limit(const std::string& root, const std::string& group) {
  return tightest(root, group, [](const std::string& folder) {
    const std::string unified = text_of(folder + "/memory.max");
    return number_in(unified.empty() ? text_of(folder + "/memory.limit_in_bytes") : unified);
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
