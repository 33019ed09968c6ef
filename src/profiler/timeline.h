// The call tree, which is built from the logs once a recording has ended.
#pragma once

#include <map>

#include "profiler/ceilings.h"
#include "profiler/log.h"

namespace taper::detail::profiling {

struct Timeline {
  profiler::EventList events;  // A parent comes before its children.
  std::vector<profiler::Allocation> allocations;
  std::map<int64_t, std::string> thread_names;
  int64_t origin = 0;  // What times count from, on the clock of now().
  double wall_time = 0;
  std::array<int64_t, kKinds> dropped = {};
  Detail detail;
  std::optional<Ceilings> ceilings;  // If the work was counted.
};

Timeline build_timeline(std::span<const Recording> recordings, const Detail& detail, int threads);

// An operator that another calls. Its work is credited to the outermost, which is the one that the user
// knows.
inline bool is_inner(const profiler::EventList& events, const profiler::Event& event) {
  return event.description->kind == Kind::op && event.parent >= 0 &&
         events[event.parent].description->kind <= Kind::kernel;
}

inline constexpr std::string_view kStepPrefix = "ProfilerStep#";
inline bool is_step(const profiler::Description& what) {
  return what.kind == Kind::range && what.name.starts_with(kStepPrefix);
}
// The steps of a schedule share one.
inline std::string key_of(const profiler::Description& what) {
  return is_step(what) ? "ProfilerStep*" : what.name;
}

std::string_view name_of(Kind kind);
void accumulate(profiler::Event& total, const profiler::Event& event);

}  // namespace taper::detail::profiling
