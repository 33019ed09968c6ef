// Turns what the library does into events.
#pragma once

#include "profiler/log.h"

namespace taper::detail::profiling {

// close_recording() takes what it returns.
uint32_t start_watching(const Detail& detail, const Room& room);

// The operator, kernel, program or backward step that this thread is in, which is what launches work on a
// device.
Mark innermost_event();

}  // namespace taper::detail::profiling
