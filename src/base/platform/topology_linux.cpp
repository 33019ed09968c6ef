#include "base/platform/topology_linux.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/platform/kernel_files_linux.h"
#include "base/platform/pages.h"
#include "base/text.h"

namespace taper::detail::platform {
namespace {

// No CPU or node that an affinity mask can name has a higher number.
constexpr int kMaxNumber = CPU_SETSIZE - 1;

// Reads a file with a list such as "0-3,8". The list is empty if the file cannot be read.
std::vector<int> read_list(const std::string& path) {
  const std::string contents = read_kernel_file(path);
  std::string_view rest = contents;
  std::vector<int> numbers;
  for (std::string_view range : split_text(take_until(rest, '\n'), ',')) {
    const int64_t first = leading_number(take_until(range, '-'));
    const int64_t last = range.empty() ? first : leading_number(range);
    for (int64_t i = first; i <= std::min<int64_t>(last, kMaxNumber); ++i)
      numbers.push_back(static_cast<int>(i));
  }
  return numbers;
}

}  // namespace

std::vector<int> allowed_cpus() {
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  std::vector<int> cpus;
  for (int cpu = 0; cpu <= kMaxNumber; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

int count_cores(const std::string& root, const std::vector<int>& cpus) {
  std::array<bool, kMaxNumber + 1> is_counted{};
  int cores = 0;
  for (const int cpu : cpus) {
    if (is_counted[cpu]) continue;
    const std::vector<int> siblings =
        read_list(root + "/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list");
    if (siblings.empty()) return 0;
    for (const int sibling : siblings) is_counted[sibling] = true;
    ++cores;
  }
  return cores;
}

std::vector<int> memory_nodes_of(const std::string& root, const std::vector<int>& cpus) {
  std::vector<int> nodes = read_list(root + "/node/has_memory");
  std::erase_if(nodes, [&](int node) {
    const std::vector<int> own = read_list(root + "/node/node" + std::to_string(node) + "/cpulist");
    return std::ranges::find_first_of(own, cpus) == own.end();
  });
  return nodes;
}

// The C library has no wrappers for these two calls. If the system refuses one, the pages stay where they
// are first touched.
void spread_over_memory_nodes(std::byte* data, size_t size) {
  static const bool has_several = read_list(std::string(kSystemDevices) + "/node/has_memory").size() > 1;
  if (!has_several) return;
  int policy = MPOL_DEFAULT;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L) != 0 || policy != MPOL_DEFAULT) return;
  const std::vector<int> nodes = memory_nodes_of(kSystemDevices, allowed_cpus());
  if (nodes.size() < 2) return;
  std::array<uint64_t, (kMaxNumber + 1) / 64> mask{};
  for (const int node : nodes) mask[node / 64] |= uint64_t{1} << (node % 64);
  // The kernel reads one bit fewer than it is told.
  syscall(SYS_mbind, data, size, int64_t{MPOL_INTERLEAVE}, mask.data(), int64_t{kMaxNumber + 2}, 0L);
}

}  // namespace taper::detail::platform
