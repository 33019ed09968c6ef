#include "distributed/job/signals.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

#include "base/platform/threads.h"

namespace taper::detail::cluster {
namespace {

struct WatchedSignal {
  int number;
  const char* name;
  bool is_fault;
  bool is_hooked = false;
  struct sigaction previous = {};
  std::atomic<bool> has_arrived = false;
};

// This state is global because a signal handler can reach nothing else.
constinit std::array<WatchedSignal, 10> watched = {{{SIGTERM, "SIGTERM", false},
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
constinit std::atomic<uint32_t> wakes{0};         // Counts the calls of wake().
constinit std::atomic<uint32_t> held_signals{0};  // Has a bit for each entry of `watched` that is being held.

void on_signal(int number, siginfo_t* details, void* context) {
  const int saved_errno = errno;
  size_t index = 0;
  while (watched[index].number != number) ++index;
  WatchedSignal& signal = watched[index];
  // A fault is held only the first time, because a virtual machine in the process may fault constantly on
  // purpose.
  if (watching_process == getpid() && !(signal.is_fault && signal.has_arrived.exchange(true))) {
    held_signals |= 1U << index;
    SignalWatch::wake();
    for (int tries = 0; tries < 40; ++tries) {
      const uint32_t held = held_signals;
      if ((held >> index & 1) == 0) break;
      platform::futex_wait(held_signals, held, 50);
    }
  }
  errno = saved_errno;
  if ((signal.previous.sa_flags & SA_SIGINFO) != 0)
    return signal.previous.sa_sigaction(number, details, context);
  if (signal.previous.sa_handler != SIG_DFL) return signal.previous.sa_handler(number);
  if (number == SIGUSR1) return;
  sigaction(number, &signal.previous, nullptr);
  std::raise(number);
}

}  // namespace

SignalWatch::SignalWatch() {
  watching_process = getpid();
  for (WatchedSignal& signal : watched) {
    signal.has_arrived = false;
    struct sigaction action{};
    sigaction(signal.number, nullptr, &action);
    // A handler that was installed over an earlier watch may still chain to on_signal(). Hooking it again
    // would make a loop.
    if (action.sa_handler == SIG_IGN || (signal.is_hooked && action.sa_handler != SIG_DFL)) continue;
    signal.previous = action;
    signal.is_hooked = true;
    action.sa_flags |= SA_SIGINFO | SA_ONSTACK | (action.sa_handler == SIG_DFL ? SA_RESTART : 0);
    action.sa_sigaction = on_signal;
    sigaction(signal.number, &action, nullptr);
  }
}

SignalWatch::~SignalWatch() {
  watching_process = 0;
  for (WatchedSignal& signal : watched) {
    struct sigaction now{};
    sigaction(signal.number, nullptr, &now);
    if (now.sa_sigaction == on_signal) {
      sigaction(signal.number, &signal.previous, nullptr);
      signal.is_hooked = false;
    }
  }
  held_signals = 0;
  platform::futex_wake(held_signals);
}

void SignalWatch::handle_signals(int milliseconds, FunctionRef<void(const char*)> act) {
  platform::futex_wait(wakes, seen_, milliseconds);
  seen_ = wakes;
  for (size_t index = 0; index < watched.size(); ++index) {
    if ((held_signals >> index & 1) == 0) continue;
    act(watched[index].name);
    held_signals &= ~(1U << index);
    platform::futex_wake(held_signals);
  }
}

void SignalWatch::wake() {
  ++wakes;
  platform::futex_wake(wakes);
}

}  // namespace taper::detail::cluster
