#include "base/mutex.h"

#include <chrono>
#include <thread>

#include "base/cancel.h"
#include "base/memory.h"
#include "base/platform/process.h"
#include "base/platform/threads.h"

namespace taper::detail {
namespace {

constexpr auto kMaxForkDelay = std::chrono::seconds(2);
constexpr auto kPollInterval = std::chrono::microseconds(100);
// Most locks are held for less time than a thread needs to fall asleep, so a waiter spins first.
constexpr int kSpinsBeforeSleep = 1000;
constexpr int kMillisecondsBetweenCancelChecks = 20;

// Locks and forks keep out of each other's way through a gate. A thread is inside the gate while it holds any
// Mutex or waits for one. A thread that forks closes the gate, and waits until the other threads have left.
constinit std::atomic<int> threads_inside{0};
constinit std::atomic<int> forks_waiting{0};
constinit thread_local int locks_held = 0;
constinit thread_local int64_t locks_taken = 0;
// Goes up in each child, which can then recognize a lock that a thread of its parent took.
constinit uint32_t fork_generation = 1;

void enter_gate() {
  ++locks_held;
  if (locks_held > 1) return;
  ++threads_inside;
  while (forks_waiting > 0) {
    --threads_inside;
    while_blocked([] { std::this_thread::sleep_for(kPollInterval); });
    ++threads_inside;
  }
}

void leave_gate() {
  --locks_held;
  if (locks_held == 0) --threads_inside;
}

void before_fork() {
  // The forking thread counts as inside the gate, so the wait ends when only forking threads are left there.
  ++forks_waiting;
  ++locks_held;
  if (locks_held == 1) ++threads_inside;
  const auto deadline = std::chrono::steady_clock::now() + kMaxForkDelay;
  while (threads_inside > forks_waiting && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(kPollInterval);
  // The threads inside the gate may need the allocator, so it is locked only after they have left.
  lock_memory_cache();
}

void after_fork_in_parent() {
  unlock_memory_cache();
  leave_gate();
  --forks_waiting;
}

void after_fork_in_child() {
  unlock_memory_cache();
  ++fork_generation;
  threads_inside = 1;
  forks_waiting = 0;
  leave_gate();
}

[[gnu::constructor]] void make_locks_safe_across_forks() {
  platform::add_fork_handlers(
      {.before = before_fork, .in_parent = after_fork_in_parent, .in_child = after_fork_in_child});
}

}  // namespace

void (*while_blocked)(FunctionRef<void()>) = [](FunctionRef<void()> wait) { wait(); };

void Mutex::lock() {
  ++locks_taken;
  enter_gate();
  try {
    while (true) {
      uint32_t holder = 0;
      if (holder_.compare_exchange_strong(holder, fork_generation)) return;
      check(holder == fork_generation,
            "the process was forked while another thread was in a long call. Load the program again");
      int spins = 0;
      while (spins < kSpinsBeforeSleep && holder_.load(std::memory_order_relaxed) != 0) ++spins;
      if (holder_ == 0) continue;
      ++waiters_;
      while_blocked([&] { platform::futex_wait(holder_, holder, kMillisecondsBetweenCancelChecks); });
      --waiters_;
      stop_if_cancelled();
    }
  } catch (...) {
    leave_gate();
    throw;
  }
}

void Mutex::unlock() {
  holder_ = 0;
  if (waiters_ > 0) platform::futex_wake(holder_);
  leave_gate();
}

int64_t mutexes_locked() { return locks_taken; }

bool holds_a_mutex() { return locks_held > 0; }

}  // namespace taper::detail
