// The implementation of ProfilerHooks, which turns the library's work into recorded events.
#pragma once

#include "profiler/log.h"

namespace taper::detail::profiling {

// Opens a recording, and returns the id to pass to close_recording().
uint32_t start_recording(const RecordingOptions& options, const RecordingBudget& budget);

// Returns the operator, kernel, program or backward node that this thread is inside of. A device's back end
// takes it as the launcher of its work.
Mark innermost_event();

}  // namespace taper::detail::profiling
