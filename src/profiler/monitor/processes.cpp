#include "profiler/monitor/processes.h"

#include <dirent.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <memory>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/platform/kernel_files_linux.h"
#include "base/platform/pages.h"
#include "base/text.h"

namespace taper::monitor {
namespace {

// Returns an empty string if the process has gone, or belongs to another user.
std::string read_proc_file(pid_t pid, const char* name) {
  return detail::platform::read_kernel_file("/proc/" + std::to_string(pid) + "/" + name);
}

double leading_integer(std::string_view text) {
  return static_cast<double>(detail::platform::leading_number(text));
}

// The number after a label, in lines such as "rchar: 12".
double number_after(std::string_view text, std::string_view label) {
  const size_t at = text.find(label);
  return at == std::string_view::npos ? 0 : leading_integer(text.substr(at + label.size()));
}

// What /proc/PID/stat says about a process.
struct ProcessStat {
  bool has_ended;
  pid_t parent;
  double own_cpu_seconds;
  double children_cpu_seconds;  // Of the children that the process has waited for.
  double threads;
  double rss_bytes;
};

// A process's CPU clock is finer than the ticks in its stat file.
std::optional<double> read_cpu_clock(pid_t pid) {
  clockid_t clock{};
  timespec time{};
  if (clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &time) != 0) return std::nullopt;
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

std::optional<ProcessStat> read_stat(pid_t pid) {
  // The fields have the numbers that proc(5) gives them.
  enum Field : uint8_t { state = 3, ppid = 4, utime = 14, stime, cutime, cstime, num_threads = 20, rss = 24 };
  const std::string text = read_proc_file(pid, "stat");
  const size_t name_end = text.rfind(") ");  // The process's name may hold any character, even these two.
  if (name_end == std::string::npos) return std::nullopt;
  std::string_view rest = std::string_view(text).substr(name_end + 2);
  const bool is_zombie = rest.starts_with('Z');
  std::array<double, rss + 1> fields{};
  for (size_t i = state; i < fields.size(); ++i) fields[i] = leading_integer(detail::take_until(rest, ' '));

  const auto ticks_per_second = static_cast<double>(sysconf(_SC_CLK_TCK));
  return ProcessStat{
    // A process whose first thread has exited shows as a zombie, even while its other threads run.
    .has_ended = is_zombie && fields[num_threads] <= 1,
    .parent = static_cast<pid_t>(fields[ppid]),
    .own_cpu_seconds = read_cpu_clock(pid).value_or((fields[utime] + fields[stime]) / ticks_per_second),
    .children_cpu_seconds = (fields[cutime] + fields[cstime]) / ticks_per_second,
    .threads = fields[num_threads],
    .rss_bytes = fields[rss] * static_cast<double>(detail::platform::page_bytes())};
}

// Sets the four I/O counters from the text of /proc/PID/io. If that could not be read, they stay as they are.
void parse_io(std::string_view text, Counters& counters) {
  if (text.empty()) return;
  counters[read_bytes] = number_after(text, "rchar:");
  counters[write_bytes] = number_after(text, "wchar:");
  counters[disk_read_bytes] = number_after(text, "\nread_bytes:");
  counters[disk_write_bytes] = number_after(text, "\nwrite_bytes:");
}

double cpu_seconds_in(const rusage& usage) {
  const auto seconds_of = [](const timeval& time) {
    return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_usec) / 1e6;
  };
  return seconds_of(usage.ru_utime) + seconds_of(usage.ru_stime);
}

}  // namespace

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double own_cpu_seconds() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return cpu_seconds_in(usage);
}

ProcessTree::ProcessTree() {
  detail::check(read_stat(getpid()).has_value(), "cannot read /proc, which the monitor needs");
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // A shell may have started children before it became this process. Those do not belong to the command.
  find_members();
  for (const auto& [pid, member] : members_) outsiders_[pid] = member.inode;
  members_.clear();
}

// Only the processes that are new since the previous call are read, so a busy host costs little.
void ProcessTree::find_members() {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("/proc"), closedir);
  if (!folder) return;
  std::unordered_map<pid_t, uint64_t> outsiders;
  std::unordered_multimap<pid_t, pid_t> new_by_parent;
  outsiders.reserve(outsiders_.size());
  while (const dirent* entry = readdir(folder.get())) {
    const auto pid = static_cast<pid_t>(leading_integer(entry->d_name));
    if (pid <= 0 || members_.contains(pid)) continue;
    outsiders[pid] = entry->d_ino;
    const auto known = outsiders_.find(pid);
    if (known != outsiders_.end() && known->second == entry->d_ino) continue;
    if (const std::optional<ProcessStat> stat = read_stat(pid)) new_by_parent.emplace(stat->parent, pid);
  }

  // A new process joins the tree if its parent is in the tree, or has just joined.
  std::vector<pid_t> parents{getpid()};
  for (const auto& [pid, member] : members_) parents.push_back(pid);
  for (size_t i = 0; i < parents.size(); ++i) {
    const auto [first, end] = new_by_parent.equal_range(parents[i]);
    for (auto entry = first; entry != end; ++entry) {
      const pid_t child = entry->second;
      if (members_.contains(child)) continue;
      members_.emplace(child, Member{.inode = outsiders[child], .order = members_found_});
      ++members_found_;
      outsiders.erase(child);
      parents.push_back(child);
    }
  }

  // If a process's parent ended during the listing, it is not known where the process belongs. It is left out
  // of the outsiders, so that the next call reads it again.
  for (const auto& [parent, child] : new_by_parent) {
    if (parent != 0 && parent != getpid() && !outsiders.contains(parent)) outsiders.erase(child);
  }
  outsiders_ = std::move(outsiders);
}

// To report a process's PSS, the kernel walks the process's page tables, which is slow. So these reads get
// only a small share of a core, and a process keeps its old value until its turn comes.
void ProcessTree::refresh_pss(pid_t pid, Member& member, double rss_bytes) {
  constexpr double kShareOfCore = 0.002;
  // The share may be saved up for this long, so that one sample can read several processes.
  constexpr double kMaxSavedSeconds = 2;
  const double start = steady_seconds();
  if (start < next_pss_time_) return;
  const std::string text = read_proc_file(pid, "smaps_rollup");
  if (!text.empty()) {
    const double shared_kilobytes = number_after(text, "\nRss:") - number_after(text, "\nPss:");
    member.shared_bytes = std::min(1024 * shared_kilobytes, rss_bytes);
  }
  member.pss_read_time = steady_seconds();
  const double cost = member.pss_read_time - start;
  next_pss_time_ = std::max(next_pss_time_, start - kMaxSavedSeconds) + cost / kShareOfCore;
}

// When a parent waits for a child, the kernel adds the child's counters to the parent's. Earlier samples have
// counted most of those already, so the counters of a process that has gone are subtracted from the gain,
// once.
//
// A parent is read before its children. If it waits for a child between the two reads, this sample sees the
// child gone but not yet the parent's gain. What cannot be subtracted now is then a debt, which the next
// sample pays. A debt lasts no longer than that, because the counters of a child that nobody waits for never
// reach any parent.
Usage ProcessTree::sample() {
  find_members();
  std::vector<pid_t> parents_first;
  parents_first.reserve(members_.size());
  for (const auto& [pid, member] : members_) parents_first.push_back(pid);
  std::ranges::sort(parents_first, {}, [&](pid_t pid) { return members_.at(pid).order; });

  struct LiveProcess {
    pid_t pid;
    Member* member;
    double rss_bytes;
  };
  std::vector<LiveProcess> alive;
  Usage usage;
  Counters gained = std::exchange(reaped_, {});
  Counters gone = {};
  for (const pid_t pid : parents_first) {
    Member& member = members_.at(pid);
    const std::optional<ProcessStat> stat = read_stat(pid);
    // If the parent is an outsider, the member has gone and another process has been given its id.
    if (!stat || (stat->parent != getpid() && outsiders_.contains(stat->parent))) {
      for (size_t i = 0; i < kCounters; ++i) gone[i] += member.total[i];
      members_.erase(pid);
      continue;
    }
    Counters total = member.total;
    total[cpu_seconds] = stat->own_cpu_seconds + stat->children_cpu_seconds;
    parse_io(read_proc_file(pid, "io"), total);
    for (size_t i = 0; i < kCounters; ++i) gained[i] += total[i] - member.total[i];
    member.total = total;
    // A process's own CPU time cannot have been counted before, so nothing is subtracted from that.
    const double own_gain = stat->own_cpu_seconds - member.own_cpu_seconds;
    member.own_cpu_seconds = stat->own_cpu_seconds;
    usage.spent[cpu_seconds] += own_gain;
    gained[cpu_seconds] -= own_gain;
    if (stat->has_ended) continue;
    usage.processes += 1;
    usage.threads += stat->threads;
    usage.rss_bytes += stat->rss_bytes;
    alive.push_back({pid, &member, stat->rss_bytes});
  }
  for (size_t i = 0; i < kCounters; ++i) {
    const double balance = std::max(gained[i] - debt_[i], 0.0) - gone[i];
    usage.spent[i] += std::max(balance, 0.0);
    debt_[i] = std::max(-balance, 0.0);
  }

  // The process whose PSS is the oldest gets the first turn.
  std::ranges::sort(alive, {}, [](const LiveProcess& process) { return process.member->pss_read_time; });
  for (const LiveProcess& process : alive) {
    refresh_pss(process.pid, *process.member, process.rss_bytes);
    usage.pss_bytes += std::max(process.rss_bytes - process.member->shared_bytes, 0.0);
  }
  return usage;
}

std::optional<int> ProcessTree::reap_children(pid_t wanted) {
  std::optional<int> wanted_status;
  while (true) {
    // wait4() reports a child's CPU time. Its I/O shows only as a step in this process's own counters.
    const std::string io_before = read_proc_file(getpid(), "io");
    int status = 0;
    rusage child_usage{};
    const pid_t pid = wait4(-1, &status, WNOHANG, &child_usage);
    if (pid <= 0) return wanted_status;
    if (pid == wanted) wanted_status = status;
    reaped_[cpu_seconds] += cpu_seconds_in(child_usage);

    const std::string io_after = read_proc_file(getpid(), "io");
    if (io_before.empty() || io_after.empty()) continue;
    Counters before = {};
    Counters after = {};
    parse_io(io_before, before);
    parse_io(io_after, after);
    before[read_bytes] +=
        static_cast<double>(io_before.size());  // That first read is itself part of the step.
    for (size_t i = 0; i < kCounters; ++i) reaped_[i] += after[i] - before[i];
  }
}

}  // namespace taper::monitor
