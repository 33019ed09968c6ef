// Cancelling long work. The work calls stop_if_cancelled() now and then, which asks the user's CancelGuards.
#pragma once

#include <taper/cancel.h>

#include "base/scoped.h"

namespace taper::detail {

// The innermost CancelGuard of this thread, or null if the thread has none. These are functions because a
// thread_local variable cannot be exported from a Windows DLL.
const CancelGuard*& cancel_guard();

// Throws an Error of the kind `cancelled` if any of this thread's guards says to stop.
void stop_if_cancelled();

// Turns cancelling off on this thread while it lives. It is for work that must not be left half done.
struct Uninterrupted : Scoped<const CancelGuard*> {
  Uninterrupted() : Scoped(cancel_guard(), nullptr) {}
};

}  // namespace taper::detail
