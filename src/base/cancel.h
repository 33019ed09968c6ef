// Where long work asks whether it should stop.
#pragma once

#include <taper/cancel.h>

#include "base/scoped.h"

namespace taper::detail {

// This thread's innermost guard.
extern constinit thread_local const CancelGuard* cancel_guard;

void ask_cancel_guard();

inline void stop_if_cancelled() {
  if (cancel_guard) ask_cancel_guard();
}

// For work that must not be left half done.
struct Uninterrupted : Scoped<const CancelGuard*> {
  Uninterrupted() : Scoped(cancel_guard, nullptr) {}
};

}  // namespace taper::detail
