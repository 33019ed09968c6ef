#include "base/cancel.h"

#include "base/check.h"

namespace taper {

constinit thread_local const CancelGuard* detail::cancel_guard = nullptr;

void detail::ask_cancel_guard() {
  const CancelGuard* guard = cancel_guard;
  const Uninterrupted uninterrupted;  // Python's signal handlers run here, and may use Taper.
  if (guard->says_stop_()) raise(Error::Kind::cancelled, "the work was cancelled", {});
}

CancelGuard::CancelGuard(std::function<bool()> should_stop)
    : should_stop_(std::move(should_stop)), outer_(std::exchange(detail::cancel_guard, this)) {}

CancelGuard::~CancelGuard() { detail::cancel_guard = outer_; }

bool CancelGuard::says_stop_() const {
  return (should_stop_ && should_stop_()) || (outer_ && outer_->says_stop_());
}

}  // namespace taper
