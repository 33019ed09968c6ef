// A profile's state: where it is in its schedule, and what it has recorded. The C++ and Python classes each
// wrap one.
#pragma once

#include "profiler/timeline.h"

namespace taper::detail::profiling {

class Session {
 public:
  using Action = profiler::Action;

  // The caller handles the options `schedule` and `on_trace_ready`.
  explicit Session(const profiler::Options& options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  // Starts a step. If it has a number, it is recorded as the range "ProfilerStep#N".
  void begin_step(Action action, std::optional<int64_t> step_number);
  // Ends a step. `next` is the action of the following step. Returns true if a cycle has ended, so that its
  // trace is ready.
  bool end_step(Action next);
  // Pauses or resumes recording within a step.
  void collect(bool enable);
  bool is_started() const { return action_.has_value(); }
  bool is_recording() const { return recording_ != 0; }

  // Raises an Error during recording. The result stays valid when the next cycle begins.
  std::shared_ptr<const Timeline> results();
  // Returns when the latest cycle began, in microseconds since the timeline's origin.
  double cycle_start() const;
  // Adds an entry to the exported trace. The value must be JSON.
  void add_metadata(const std::string& key, const std::string& json);
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

 private:
  RecordingOptions recording_options_;
  bool accumulates_;
  int64_t max_events_;
  std::optional<Action> action_;  // The current step's action, or nothing between steps.
  bool in_cycle_ = false;
  uint32_t recording_ = 0;
  Mark step_;
  RecordingBudget budget_;
  int threads_ = 1;
  int64_t cycle_start_ = 0;
  std::vector<Recording> recordings_;
  std::shared_ptr<const Timeline> timeline_;  // Built from `recordings_` on first use.
  std::map<std::string, std::string> metadata_;
};

}  // namespace taper::detail::profiling
