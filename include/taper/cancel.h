// Cancelling long-running work.
#pragma once

#include <functional>

namespace taper {

// Lets the calling thread's work be cancelled while the guard lives. Once `should_stop` returns true, a load,
// a program call, an operator or a backward pass throws an Error of kind `cancelled`. An optimizer's step and
// load_state_dict() always finish.
//
//   const taper::CancelGuard guard([&] { return token.stop_requested() || Clock::now() > deadline; });
class CancelGuard {
 public:
  // Taper calls `should_stop` on this thread, between kernels and inside long kernels. It must be quick, and
  // must not call Taper.
  explicit CancelGuard(std::function<bool()> should_stop);
  // A guard cannot be copied.
  CancelGuard(const CancelGuard&) = delete;
  CancelGuard& operator=(const CancelGuard&) = delete;
  ~CancelGuard();

  // For Taper's own use: whether this guard, or an outer one, asks to stop.
  bool says_stop_() const;

 private:
  std::function<bool()> should_stop_;
  const CancelGuard* outer_;
};

}  // namespace taper
