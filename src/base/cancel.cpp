#include "base/cancel.h"

#include "base/check.h"

namespace taper {

namespace {

constinit thread_local const CancelGuard* innermost_guard = nullptr;

}  // namespace

const CancelGuard*& detail::cancel_guard() { return innermost_guard; }

void detail::stop_if_cancelled() {
  const CancelGuard* guard = innermost_guard;
  if (!guard) return;
  const Uninterrupted uninterrupted;  // Python's signal handlers run here, and may use Taper.
  if (guard->says_stop_()) raise(Error::Kind::cancelled, "the work was cancelled", {});
}

CancelGuard::CancelGuard(std::function<bool()> should_stop)
    : should_stop_(std::move(should_stop)), outer_(std::exchange(innermost_guard, this)) {}

CancelGuard::~CancelGuard() { innermost_guard = outer_; }

bool CancelGuard::says_stop_() const {
  return (should_stop_ && should_stop_()) || (outer_ && outer_->says_stop_());
}

}  // namespace taper
