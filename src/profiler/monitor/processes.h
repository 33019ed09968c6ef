// What all the descendants of this process use, from /proc.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>

namespace taper::monitor {

// What only grows. The first two of I/O count all reads and writes, and the others what reached storage.
enum Counter : uint8_t { cpu_seconds, read_bytes, write_bytes, disk_read_bytes, disk_write_bytes, kCounters };
using Counters = std::array<double, kCounters>;

struct Usage {
  Counters spent = {};  // Since the sample before.
  double rss_bytes = 0, pss_bytes = 0, processes = 0, threads = 0;
};

class ProcessTree {
 public:
  // Orphans then become this process's children, so that none leaves the tree.
  ProcessTree();

  Usage sample();
  // Waits for the children that have ended. It returns the status of that one, if it is among them.
  std::optional<int> reap(pid_t wanted);

 private:
  struct Member {
    uint64_t inode;  // Of its folder.
    int64_t rank;    // A parent's is lower than its children's.
    double own_cpu = 0;
    Counters total = {};  // With that of the children which it has waited for.
    double shared_bytes = 0, pss_time = 0;
  };

  void find_members();
  void refresh_pss(pid_t pid, Member& member, double rss);

  std::map<pid_t, Member> members_;
  std::unordered_map<pid_t, uint64_t> strangers_;  // None can ever join. An inode tells it from a later one.
  int64_t ranks_ = 0;
  Counters reaped_ = {}, owed_ = {};
  double next_pss_time_ = 0;
};

double seconds_now();
double cpu_seconds_in(const rusage& used);

}  // namespace taper::monitor
