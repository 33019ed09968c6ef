#include "distributed/signals.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

#include "base/platform/threads.h"

namespace taper::detail::cluster {
namespace {

struct Watched {
  int number;
  const char* name;
  bool is_fault;
  bool is_hooked = false;
  struct sigaction before = {};
  std::atomic<bool> has_come = false;
};

// A handler can reach nothing but globals.
constinit std::array<Watched, 10> watched = {{{SIGTERM, "SIGTERM", false},
                                              {SIGINT, "SIGINT", false},
                                              {SIGHUP, "SIGHUP", false},
                                              {SIGQUIT, "SIGQUIT", false},
                                              {SIGUSR1, "SIGUSR1", false},
                                              {SIGABRT, "SIGABRT", true},
                                              {SIGSEGV, "SIGSEGV", true},
                                              {SIGBUS, "SIGBUS", true},
                                              {SIGFPE, "SIGFPE", true},
                                              {SIGILL, "SIGILL", true}}};
constinit std::atomic<pid_t> watching_process{0};
constinit std::atomic<uint32_t> wakes{0}, waiting{0};  // The second has a bit for each signal.

void on_signal(int number, siginfo_t* details, void* context) {
  const int saved_errno = errno;
  size_t index = 0;
  while (watched[index].number != number) ++index;
  Watched& signal = watched[index];
  // A virtual machine in the process may fault all the time, on purpose.
  if (watching_process == getpid() && !(signal.is_fault && signal.has_come.exchange(true))) {
    waiting |= 1U << index;
    SignalWatch::wake();
    for (uint32_t tries = 0, now = 0; tries < 40 && ((now = waiting) >> index & 1) != 0; ++tries)
      platform::futex_wait(waiting, now, 50);
  }
  errno = saved_errno;
  if ((signal.before.sa_flags & SA_SIGINFO) != 0) return signal.before.sa_sigaction(number, details, context);
  if (signal.before.sa_handler != SIG_DFL) return signal.before.sa_handler(number);
  if (number == SIGUSR1) return;
  sigaction(number, &signal.before, nullptr);
  std::raise(number);
}

}  // namespace

SignalWatch::SignalWatch() {
  watching_process = getpid();
  for (Watched& signal : watched) {
    signal.has_come = false;
    struct sigaction action{};
    sigaction(signal.number, nullptr, &action);
    // A handler that came after an earlier watch may still pass signals on to this one.
    if (action.sa_handler == SIG_IGN || (signal.is_hooked && action.sa_handler != SIG_DFL)) continue;
    signal.before = action;
    signal.is_hooked = true;
    action.sa_flags |= SA_SIGINFO | SA_ONSTACK | (action.sa_handler == SIG_DFL ? SA_RESTART : 0);
    action.sa_sigaction = on_signal;
    sigaction(signal.number, &action, nullptr);
  }
}

SignalWatch::~SignalWatch() {
  watching_process = 0;
  for (Watched& signal : watched) {
    struct sigaction now{};
    sigaction(signal.number, nullptr, &now);
    if (now.sa_sigaction == on_signal) {
      sigaction(signal.number, &signal.before, nullptr);
      signal.is_hooked = false;
    }
  }
  waiting = 0;
  platform::futex_wake(waiting);
}

void SignalWatch::attend(int milliseconds, FunctionRef<void(const char*)> act) {
  platform::futex_wait(wakes, seen_, milliseconds);
  seen_ = wakes;
  for (size_t index = 0; index < watched.size(); ++index) {
    if ((waiting >> index & 1) == 0) continue;
    act(watched[index].name);
    waiting &= ~(1U << index);
    platform::futex_wake(waiting);
  }
}

void SignalWatch::wake() {
  ++wakes;
  platform::futex_wake(wakes);
}

}  // namespace taper::detail::cluster
