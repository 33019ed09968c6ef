#include "profiler/monitor/processes.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <memory>
#include <utility>
#include <vector>

#include "base/check.h"

namespace taper::monitor {
namespace {

// Reading a process's proportional size walks its page tables, so that gets only this share of a core.
constexpr double kPssShare = 0.002;

// Nothing if the process has gone, or is another user's.
std::string read_proc(pid_t pid, const char* name) {
  const int file = open(("/proc/" + std::to_string(pid) + "/" + name).c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return "";
  std::array<char, 4096> text;
  const ssize_t size = read(file, text.data(), text.size());
  close(file);
  return {text.data(), static_cast<size_t>(std::max<ssize_t>(size, 0))};
}

double number_at(std::string_view text, size_t at) {
  int64_t value = 0;
  at = std::min(text.find_first_not_of(' ', at), text.size());
  std::from_chars(text.data() + at, text.data() + text.size(), value);
  return static_cast<double>(value);
}

// From lines such as "rchar: 12".
double entry_of(std::string_view text, std::string_view name) {
  const size_t at = text.find(name);
  return at == std::string_view::npos ? 0 : number_at(text, at + name.size());
}

struct Stat {
  bool is_zombie;
  pid_t parent;
  double own_cpu, children_cpu, threads, rss_bytes;
};

std::optional<Stat> read_stat(pid_t pid) {
  const std::string text = read_proc(pid, "stat");
  size_t at = text.rfind(") ");  // The name before it may hold anything.
  if (at == std::string::npos) return std::nullopt;
  const bool is_zombie = text[at + 2] == 'Z';
  std::array<double, 25> field{};  // Numbered as in proc(5).
  for (size_t i = 3; i < field.size() && (at = text.find(' ', at + 1)) != std::string::npos; ++i)
    field[i] = number_at(text, at);
  const auto ticks = static_cast<double>(sysconf(_SC_CLK_TCK));
  // The process's clock is finer than its ticks.
  double own_cpu = (field[14] + field[15]) / ticks;
  timespec time{};
  if (clockid_t clock{}; clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &time) == 0)
    own_cpu = static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
  return Stat{is_zombie && field[20] <= 1,
              static_cast<pid_t>(field[4]),
              own_cpu,
              (field[16] + field[17]) / ticks,
              field[20],
              field[24] * static_cast<double>(sysconf(_SC_PAGESIZE))};
}

// False if it cannot be read.
bool read_io(std::string_view text, Counters& counters) {
  if (text.empty()) return false;
  counters[read_bytes] = entry_of(text, "rchar:");
  counters[write_bytes] = entry_of(text, "wchar:");
  counters[disk_read_bytes] = entry_of(text, "\nread_bytes:");
  counters[disk_write_bytes] = entry_of(text, "\nwrite_bytes:");
  return true;
}

}  // namespace

double cpu_seconds_in(const rusage& used) {
  const auto seconds_of = [](const timeval& time) {
    return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_usec) / 1e6;
  };
  return seconds_of(used.ru_utime) + seconds_of(used.ru_stime);
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

ProcessTree::ProcessTree() {
  detail::check(read_stat(getpid()).has_value(), "cannot read /proc, which the monitor needs");
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  find_members();
  // Children that a shell started before it became this process are not the command's.
  for (const auto& [pid, member] : members_) strangers_[pid] = member.inode;
  members_.clear();
}

// Only the processes that are new since the last time are read, so a busy host costs little.
void ProcessTree::find_members() {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("/proc"), closedir);
  if (!folder) return;
  std::unordered_map<pid_t, uint64_t> strangers;
  std::unordered_multimap<pid_t, pid_t> new_children;
  strangers.reserve(strangers_.size());
  while (const dirent* entry = readdir(folder.get())) {
    const auto pid = static_cast<pid_t>(number_at(entry->d_name, 0));
    if (pid <= 0 || members_.contains(pid)) continue;
    strangers[pid] = entry->d_ino;
    if (const auto known = strangers_.find(pid); known != strangers_.end() && known->second == entry->d_ino)
      continue;
    if (const std::optional<Stat> stat = read_stat(pid)) new_children.emplace(stat->parent, pid);
  }
  std::vector<pid_t> parents{getpid()};
  for (const auto& [pid, member] : members_) parents.push_back(pid);
  for (size_t i = 0; i < parents.size(); ++i) {
    for (auto [child, end] = new_children.equal_range(parents[i]); child != end; ++child) {
      if (!members_.try_emplace(child->second, Member{strangers[child->second], ++ranks_}).second) continue;
      strangers.erase(child->second);
      parents.push_back(child->second);
    }
  }
  // One whose parent ended during the listing is looked at again.
  for (const auto& [parent, child] : new_children) {
    if (parent != 0 && parent != getpid() && !strangers.contains(parent)) strangers.erase(child);
  }
  strangers_ = std::move(strangers);
}

void ProcessTree::refresh_pss(pid_t pid, Member& member, double rss) {
  const double start = seconds_now();
  if (start < next_pss_time_) return;
  const std::string text = read_proc(pid, "smaps_rollup");
  if (!text.empty())
    member.shared_bytes = std::min(1024 * (entry_of(text, "\nRss:") - entry_of(text, "\nPss:")), rss);
  member.pss_time = seconds_now();
  // Up to two seconds' worth may be saved up, so that a sample can read several processes.
  next_pss_time_ = std::max(next_pss_time_, start - 2) + (member.pss_time - start) / kPssShare;
}

// The kernel adds a child's counters to its parent's when that waits for it. So what has been counted of a
// process that has gone is taken off once. A parent is read before its children, and if it waits between the
// two readings the debt stands until the next sample. It stands no longer, as the counters of a child that
// nobody waits for reach no one.
Usage ProcessTree::sample() {
  find_members();
  std::vector<std::pair<pid_t, Member*>> order;
  for (auto& [pid, member] : members_) order.emplace_back(pid, &member);
  std::ranges::sort(order, {}, [](const auto& entry) { return entry.second->rank; });
  Usage usage;
  Counters gained = std::exchange(reaped_, {}), gone = {};
  std::vector<std::tuple<pid_t, Member*, double>> alive;
  for (const auto& [pid, member] : order) {
    const std::optional<Stat> stat = read_stat(pid);
    // With a stranger for a parent, it is another process that has the number of one which has gone.
    if (!stat || (stat->parent != getpid() && strangers_.contains(stat->parent))) {
      for (size_t i = 0; i < kCounters; ++i) gone[i] += member->total[i];
      members_.erase(pid);
      continue;
    }
    Counters total = member->total;
    total[cpu_seconds] = stat->own_cpu + stat->children_cpu;
    read_io(read_proc(pid, "io"), total);
    for (size_t i = 0; i < kCounters; ++i) gained[i] += total[i] - member->total[i];
    // A process's own time is sure, whatever becomes of its children's.
    const double own = stat->own_cpu - std::exchange(member->own_cpu, stat->own_cpu);
    usage.spent[cpu_seconds] += own;
    gained[cpu_seconds] -= own;
    member->total = total;
    if (stat->is_zombie) continue;
    usage.processes += 1;
    usage.threads += stat->threads;
    usage.rss_bytes += stat->rss_bytes;
    alive.emplace_back(pid, member, stat->rss_bytes);
  }
  for (size_t i = 0; i < kCounters; ++i) {
    const double left = std::max(gained[i] - owed_[i], 0.0) - gone[i];
    usage.spent[i] += std::max(left, 0.0);
    owed_[i] = std::max(-left, 0.0);
  }
  std::ranges::sort(alive, {}, [](const auto& entry) { return std::get<1>(entry)->pss_time; });
  for (const auto& [pid, member, rss] : alive) {
    refresh_pss(pid, *member, rss);
    usage.pss_bytes += std::max(rss - member->shared_bytes, 0.0);
  }
  return usage;
}

std::optional<int> ProcessTree::reap(pid_t wanted) {
  std::optional<int> found;
  for (;;) {
    // A child's I/O shows as a step in this process's own, to which the first reading adds itself.
    const std::string text = read_proc(getpid(), "io");
    int status = 0;
    rusage used{};
    const pid_t pid = wait4(-1, &status, WNOHANG, &used);
    if (pid <= 0) return found;
    if (pid == wanted) found = status;
    Counters before = {}, after = {};
    if (read_io(text, before) && read_io(read_proc(getpid(), "io"), after))
      before[read_bytes] += static_cast<double>(text.size());
    else
      before = {};
    after[cpu_seconds] = cpu_seconds_in(used);
    for (size_t i = 0; i < kCounters; ++i) reaped_[i] += after[i] - before[i];
  }
}

}  // namespace taper::monitor
