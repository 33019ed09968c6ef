// Threads on POSIX systems. Futexes, thread ids and the coarse clock are Linux's.
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <ctime>

#include "base/platform/threads.h"

namespace taper::detail::platform {

bool start_background_thread(const char* name, void* (*main)(void*), void* argument) {
  // A new thread inherits the signal mask of the thread that starts it.
  const SignalsBlocked blocked;
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, main, argument) == 0;
  if (started) {
    pthread_setname_np(thread, name);
    pthread_detach(thread);
  }
  return started;
}

int64_t thread_id() { return gettid(); }

std::string thread_name() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return name.data();
}

void set_thread_name(const char* name) { pthread_setname_np(pthread_self(), name); }

bool is_main_thread() { return gettid() == getpid(); }

void futex_wait(std::atomic<uint32_t>& word, uint32_t value, int milliseconds) {
  const timespec timeout{0, milliseconds * 1'000'000L};
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, milliseconds > 0 ? &timeout : nullptr);
}

void futex_wake(std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1); }

void sleep_forever() {
  while (true) pause();
}

int64_t coarse_milliseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

ThreadExitHook::ThreadExitHook(void (*function)(void*)) noexcept {
  pthread_key_t key{};
  has_key_ = pthread_key_create(&key, function) == 0;
  key_ = key;
}

bool ThreadExitHook::enable_for_this_thread(void* argument) const noexcept {
  return has_key_ && pthread_setspecific(static_cast<pthread_key_t>(key_), argument) == 0;
}

SignalsBlocked::SignalsBlocked() {
  sigset_t blocked;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  sigset_t previous{};
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  static_assert(sizeof previous <= sizeof previous_mask_);
  std::memcpy(previous_mask_.data(), &previous, sizeof previous);
}

SignalsBlocked::~SignalsBlocked() {
  sigset_t previous;
  std::memcpy(&previous, previous_mask_.data(), sizeof previous);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

ThreadCancellationBlocked::ThreadCancellationBlocked() {
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_state_);
}

ThreadCancellationBlocked::~ThreadCancellationBlocked() { pthread_setcancelstate(previous_state_, nullptr); }

}  // namespace taper::detail::platform
