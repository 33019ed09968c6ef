// The tree of events, which is built from the threads' logs once recording has ended. Its times are in
// microseconds.
#pragma once

#include <map>

#include "profiler/log.h"
#include "profiler/roofline.h"

namespace taper::detail::profiling {

struct Timeline {
  profiler::EventList events;  // A parent comes before its children.
  std::vector<profiler::Allocation> allocations;
  std::map<int64_t, std::string> thread_names;
  int64_t origin = 0;  // The moment from which times count, on the clock of now().
  double wall_time = 0;
  std::array<int64_t, kKinds> dropped = {};
  RecordingOptions options;
  std::optional<Roofline> roofline;  // Set only if costs were recorded.
};

// `threads` is the number of threads for which the roofline is measured.
Timeline build_timeline(std::span<const Recording> recordings, const RecordingOptions& options, int threads);

// Whether the event is an operator that another operator or a kernel called. Its cost is credited to the
// outermost one, which is the operator that the user knows.
inline bool is_nested_op(const profiler::EventList& events, const profiler::Event& event) {
  return event.description->kind == Kind::op && event.parent >= 0 &&
         events[event.parent].description->kind <= Kind::kernel;
}

inline constexpr std::string_view kStepPrefix = "ProfilerStep#";
inline bool is_step(const profiler::Description& description) {
  return description.kind == Kind::range && description.name.starts_with(kStepPrefix);
}
// Returns the name under which events are summed. All steps of a schedule share one name.
inline std::string grouping_name(const profiler::Description& description) {
  return is_step(description) ? "ProfilerStep*" : description.name;
}

std::string_view name_of(Kind kind);
// Adds an event's count, times, cost and memory to `total`.
void accumulate(profiler::Event& total, const profiler::Event& event);

}  // namespace taper::detail::profiling
