#include "base/platform/cgroups_linux.h"

#include <algorithm>
#include <limits>

#include "base/numbers.h"
#include "base/platform/kernel_files_linux.h"
#include "base/text.h"

namespace taper::detail::platform {
namespace {

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

// These two read the limit of the one group in `folder`, and return 0 or less if that group has none. They
// try the file of version 2 first, and then the files of version 1.
int64_t read_cpu_limit(const std::string& folder) {
  std::string text = read_kernel_file(folder + "/cpu.max");  // The quota, a space, and the period.
  if (text.empty()) {
    text = read_kernel_file(folder + "/cpu.cfs_quota_us") + " " +
           read_kernel_file(folder + "/cpu.cfs_period_us");
  }
  std::string_view rest = text;
  const int64_t quota = leading_number(take_until(rest, ' '));
  const int64_t period = leading_number(rest);
  return period > 0 ? ceil_div(quota, period) : 0;
}

int64_t read_memory_limit(const std::string& folder) {
  const std::string text = read_kernel_file(folder + "/memory.max");
  return leading_number(text.empty() ? read_kernel_file(folder + "/memory.limit_in_bytes") : text);
}

using LimitReader = int64_t (*)(const std::string& folder);

int64_t tightest_limit(const std::string& root, std::string group, LimitReader read_limit) {
  int64_t tightest = kNoLimit;
  while (true) {
    const int64_t limit = read_limit(root + group);
    if (limit > 0) tightest = std::min(tightest, limit);
    const size_t slash = group.rfind('/');
    if (slash == std::string::npos) return tightest;
    group.resize(slash);
  }
}

// Each line of /proc/self/cgroup is "id:controllers:group". Version 2 has one tree, whose line names no
// controller. Version 1 has a tree for each controller.
int64_t own_tightest_limit(const std::string& controller, LimitReader read_limit) {
  int64_t tightest = kNoLimit;
  const std::string text = read_kernel_file("/proc/self/cgroup");
  for (std::string_view line : split_text(text, '\n')) {
    take_until(line, ':');
    const std::vector<std::string_view> controllers = split_text(take_until(line, ':'), ',');
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && std::ranges::count(controllers, controller) == 0) continue;
    const std::string root = is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/" + controller;
    tightest = std::min(tightest, tightest_limit(root, std::string(line), read_limit));
  }
  return tightest;
}

}  // namespace

int64_t cgroup_cpu_limit(const std::string& root, const std::string& group) {
  return tightest_limit(root, group, read_cpu_limit);
}

int64_t cgroup_memory_limit(const std::string& root, const std::string& group) {
  return tightest_limit(root, group, read_memory_limit);
}

int64_t own_cgroup_cpu_limit() { return own_tightest_limit("cpu", read_cpu_limit); }

int64_t own_cgroup_memory_limit() { return own_tightest_limit("memory", read_memory_limit); }

}  // namespace taper::detail::platform
