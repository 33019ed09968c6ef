// Waiting on a library that makes progress only while it is polled, as MPI and UCX do.
#pragma once

#include <algorithm>
#include <thread>

#include "distributed/transport.h"

namespace taper::detail::cluster {

// Such a library's own waits take a whole core. This polls without pause for as long as the transfer should
// take, about 64 KiB a millisecond, and then backs off.
class Poller {
 public:
  explicit Poller(int64_t bytes) : busy_until_(Clock::now() + Milliseconds(1 + (bytes >> 16))) {}

  // Calls `is_done` at least once, and until it returns true or `limit` has passed. Returns its last answer.
  template <class IsDone>
  bool wait(Milliseconds limit, IsDone is_done) const {
    for (const auto end = Clock::now() + limit;;) {
      if (is_done()) return true;
      const auto now = Clock::now();
      if (now >= end) return false;
      if (now < busy_until_) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<Clock::duration>((now - busy_until_) / 8, Milliseconds(1)));
      }
    }
  }

 private:
  Clock::time_point busy_until_;
};

}  // namespace taper::detail::cluster
