// Cancelling long work. The work calls stop_if_cancelled() now and then, which asks the user's CancelGuards.
#pragma once

#include <taper/cancel.h>

#include "base/scoped.h"

namespace taper::detail {

// The innermost CancelGuard of this thread, or null if the thread has none.
extern constinit thread_local const CancelGuard* cancel_guard;

// The slow path of stop_if_cancelled(). `cancel_guard` must not be null.
void ask_cancel_guard();

// Throws an Error of the kind `cancelled` if any of this thread's guards says to stop.
inline void stop_if_cancelled() {
  if (cancel_guard) ask_cancel_guard();
}

// Turns cancelling off on this thread while it lives. It is for work that must not be left half done.
struct Uninterrupted : Scoped<const CancelGuard*> {
  Uninterrupted() : Scoped(cancel_guard, nullptr) {}
};

}  // namespace taper::detail
