// Has a thread act on a signal before the signal takes its course.
#pragma once

#include <cstdint>

#include "base/function_ref.h"

namespace taper::detail::cluster {

// While it lives, a signal that would end the process waits until attend() has seen it, for two seconds at
// most, and then does what it did before. SIGUSR1 no longer ends the process. One lives at a time.
class SignalWatch {
 public:
  SignalWatch();
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  // Sleeps for that long at most, and then calls `act` with the name of a signal that has come.
  void attend(int milliseconds, FunctionRef<void(const char*)> act);
  // From any thread: ends that sleep, or the next.
  static void wake();

 private:
  uint32_t seen_ = 0;
};

}  // namespace taper::detail::cluster
