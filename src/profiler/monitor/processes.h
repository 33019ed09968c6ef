// Measures the resources that all the descendants of this process use, from Linux's /proc.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>

namespace taper::monitor {

// The quantities that only grow. `read_bytes` and `write_bytes` count all reads and writes, and the two
// `disk_` counters only those that reached storage.
enum Counter : uint8_t { cpu_seconds, read_bytes, write_bytes, disk_read_bytes, disk_write_bytes, kCounters };
using Counters = std::array<double, kCounters>;

struct Usage {
  Counters spent = {};   // Since the previous sample.
  double rss_bytes = 0;  // The resident set size, which counts a shared page in each process that has it.
  double pss_bytes = 0;  // The proportional set size, which divides a shared page among those processes.
  double processes = 0;
  double threads = 0;
};

class ProcessTree {
 public:
  // From now on, an orphaned descendant becomes this process's child, so that no process can leave the tree.
  ProcessTree();

  Usage sample();
  // Collects the children that have ended. If `wanted` is among them, returns its status in the form of
  // waitpid().
  std::optional<int> reap_children(pid_t wanted);

 private:
  // A process in the tree.
  struct Member {
    uint64_t inode;  // Of the process's folder in /proc.
    int64_t order;   // The order in which members were found. A parent comes before its children.
    double own_cpu_seconds = 0;
    Counters total = {};      // These include the counters of the children that the process has waited for.
    double shared_bytes = 0;  // Its RSS minus its PSS, when those were last read.
    double pss_read_time = 0;
  };

  void find_members();
  void refresh_pss(pid_t pid, Member& member, double rss_bytes);

  std::map<pid_t, Member> members_;
  int64_t members_found_ = 0;
  // The processes outside the tree, none of which can ever join it. The inode of each one's folder tells it
  // apart from a later process that has the same id.
  std::unordered_map<pid_t, uint64_t> outsiders_;
  Counters reaped_ = {};  // The counters of the children that were reaped since the previous sample.
  Counters debt_ = {};    // See sample().
  double next_pss_time_ = 0;
};

// The time on a steady clock.
double steady_seconds();
// The CPU time of this process alone.
double own_cpu_seconds();

}  // namespace taper::monitor
