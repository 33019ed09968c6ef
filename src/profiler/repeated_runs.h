// Profiling a piece of work by running it many times, and reading back the profile that was saved of such
// runs.
#pragma once

#include <taper/profiler.h>

#include <optional>

#include "base/function_ref.h"
#include "profiler/report/summary.h"

namespace taper::detail::profiling {

// Warms `run` up, and then records `runs` calls of it as one step each. If `runs` is 0, it records up to 100
// calls, as many as fit in `seconds`. After each call, `on_progress` is told the fraction of the work that is
// done.
profiler::Profile profile_runs(FunctionRef<void()> run, int runs, double seconds,
                               FunctionRef<void(double)> on_progress);

// Reads a summary in JSON, or the summary in a trace. Returns nothing if the file is not JSON, as a model is
// not.
std::optional<Summary> read_saved_profile(const std::string& path);

}  // namespace taper::detail::profiling
