// Lets a thread act on a signal, such as by dumping the flight recorder, before the signal takes effect.
#pragma once

#include <cstdint>

#include "base/function_ref.h"

namespace taper::detail::cluster {

// While this object lives, a signal that would end the process is held until handle_signals() has seen it,
// for at most two seconds. The signal's earlier handler or default action then runs. SIGUSR1 no longer ends
// the process. Only one SignalWatch may live at a time.
class SignalWatch {
 public:
  SignalWatch();
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  // Sleeps until a signal or wake() comes, for at most `milliseconds`. Then calls `act` with the name of each
  // held signal.
  void handle_signals(int milliseconds, FunctionRef<void(const char*)> act);
  // Ends the current or the next sleep of handle_signals(). Any thread may call this.
  static void wake();

 private:
  uint32_t seen_ = 0;
};

}  // namespace taper::detail::cluster
