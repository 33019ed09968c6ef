// Locks for a library inside someone else's process.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "base/function_ref.h"

namespace taper::detail {

// fork() waits until no other thread holds one, so that the child finds whole what they guard. It waits for
// two seconds at most: a lock that was held for longer is then an error in the child, and not a hang. A wait
// for one can be cancelled.
class Mutex {
 public:
  void lock();
  void unlock();

 private:
  std::atomic<uint32_t> holder_{0};  // The generation of forks in which it was locked, or 0.
  std::atomic<uint32_t> waiters_{0};
};

bool holds_a_mutex();

// Runs each wait for a Mutex. An interpreter gives up its own lock here, which the holder may be waiting for.
extern void (*while_blocked)(FunctionRef<void()> wait);

// Sleeps while `word` holds `value`, with `milliseconds` for no longer than that. It may return early.
void futex_wait(std::atomic<uint32_t>& word, uint32_t value, int milliseconds = 0);
void futex_wake(std::atomic<uint32_t>& word);

}  // namespace taper::detail
