// Stopping long work.
#pragma once

#include <functional>

namespace taper {

// While it lives, what this thread asks of Taper (a load, a call, an operator, a backward pass) ends with an
// Error of kind `cancelled` once `should_stop` returns true. That is asked on this thread, between kernels
// and within long ones, so it must be quick, and must not call Taper. An optimizer's step and
// load_state_dict() always finish.
//
//   const taper::CancelGuard guard([&] { return token.stop_requested() || Clock::now() > deadline; });
class CancelGuard {
 public:
  explicit CancelGuard(std::function<bool()> should_stop);
  CancelGuard(const CancelGuard&) = delete;
  CancelGuard& operator=(const CancelGuard&) = delete;
  ~CancelGuard();

  // For Taper's own use: whether this guard, or one around it, says to stop.
  bool says_stop_() const;

 private:
  std::function<bool()> should_stop_;
  const CancelGuard* outer_;
};

}  // namespace taper
