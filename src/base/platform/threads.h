// Threads: starting and naming them, and waiting for each other.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

namespace taper::detail::platform {

// Starts a thread that runs `main(argument)` and is never joined. As under SignalsBlocked, the thread
// receives no signals except its own faults. Returns false if the system refuses.
bool start_background_thread(const char* name, void* (*main)(void*), void* argument);

// These are about the calling thread. The id and the name are the ones that debuggers and profilers show. A
// name has at most 15 characters.
int64_t thread_id();
std::string thread_name();
void set_thread_name(const char* name);
bool is_main_thread();

// Sleeps while `word` holds `value`, until futex_wake() is called on it. If `milliseconds` is not 0, the
// sleep lasts no longer than that, which must be under a second. The sleep may also end for no reason. A
// signal handler may call both functions.
void futex_wait(std::atomic<uint32_t>& word, uint32_t value, int milliseconds = 0);
// Wakes one thread that sleeps on `word`.
void futex_wake(std::atomic<uint32_t>& word);

// Puts the calling thread to sleep until the process ends.
[[noreturn]] void sleep_forever();

// A steady clock that is cheaper to read than std::chrono's, but moves in steps of a few milliseconds.
int64_t coarse_milliseconds();

// Calls a function when a thread ends. The destructor of a thread_local would do the same, but the C++
// runtime aborts the process if memory runs out while it registers one. Give a ThreadExitHook static storage.
class ThreadExitHook {
 public:
  explicit ThreadExitHook(void (*function)(void* argument)) noexcept;

  // Has the function called with `argument`, which is not null, when the calling thread ends. Returns false
  // if the system has no room to remember that.
  bool enable_for_this_thread(void* argument) const noexcept;

 private:
  uintptr_t key_ = 0;
  bool has_key_ = false;
};

// While this object lives, the threads that the calling thread starts receive no signals except their own
// faults. Other signals are meant for the host program's own threads.
class SignalsBlocked {
 public:
  SignalsBlocked();
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked();

 private:
  std::array<std::byte, 128> previous_mask_;
};

// While this object lives, the system does not cancel the calling thread. Cancelling a POSIX thread unwinds
// its stack, which would end the process at the first noexcept function.
class ThreadCancellationBlocked {
 public:
  ThreadCancellationBlocked();
  ThreadCancellationBlocked(const ThreadCancellationBlocked&) = delete;
  ThreadCancellationBlocked& operator=(const ThreadCancellationBlocked&) = delete;
  ~ThreadCancellationBlocked();

 private:
  int previous_state_ = 0;
};

}  // namespace taper::detail::platform
