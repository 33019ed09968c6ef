#include "base/mutex.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "base/cancel.h"
#include "base/memory.h"

namespace taper::detail {
namespace {

constexpr auto kLongestForkDelay = std::chrono::seconds(2);
constexpr auto kNap = std::chrono::microseconds(100);

// The gate that fork() closes. A thread is inside while it holds any lock, or waits for one.
constinit std::atomic<int> threads_inside{0}, forks_waiting{0};
constinit thread_local int locks_held = 0;
constinit uint32_t fork_generation = 1;

void enter_gate() {
  if (locks_held++ > 0) return;
  while (++threads_inside, forks_waiting > 0) {
    --threads_inside;
    while_blocked([] { std::this_thread::sleep_for(kNap); });
  }
}

void leave_gate() {
  if (--locks_held == 0) --threads_inside;
}

void close_gate() {
  ++forks_waiting;
  if (locks_held++ == 0) ++threads_inside;
  const auto deadline = std::chrono::steady_clock::now() + kLongestForkDelay;
  while (threads_inside > forks_waiting && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(kNap);
}

// Those inside the gate may need the allocator, so it is locked only after they have left.
[[gnu::constructor]] void prepare_for_forks() {
  pthread_atfork(
      [] {
        close_gate();
        lock_memory_cache();
      },
      [] {
        unlock_memory_cache();
        leave_gate();
        --forks_waiting;
      },
      [] {
        unlock_memory_cache();
        ++fork_generation;
        threads_inside = 1;
        forks_waiting = 0;
        leave_gate();
      });
}

}  // namespace

void (*while_blocked)(FunctionRef<void()>) = [](FunctionRef<void()> wait) { wait(); };

void Mutex::lock() {
  enter_gate();
  try {
    for (uint32_t holder = 0; !holder_.compare_exchange_strong(holder, fork_generation); holder = 0) {
      check(holder == fork_generation,
            "the process was forked while another thread was in a long call. Load the program again");
      // Most locks are held for less time than it takes to fall asleep.
      for (int spins = 0; spins < 1000 && holder_.load(std::memory_order_relaxed) != 0;) ++spins;
      if (holder_ == 0) continue;
      ++waiters_;
      while_blocked([&] { futex_wait(holder_, holder, 20); });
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
  if (waiters_ > 0) futex_wake(holder_);
  leave_gate();
}

bool holds_a_mutex() { return locks_held > 0; }

void futex_wait(std::atomic<uint32_t>& word, uint32_t value, int milliseconds) {
  const timespec timeout{0, milliseconds * 1'000'000L};
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, milliseconds > 0 ? &timeout : nullptr);
}

void futex_wake(std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1); }

}  // namespace taper::detail
