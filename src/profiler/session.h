// A profile's state: its schedule's steps, and what it has recorded. C++ and Python each wrap one.
#pragma once

#include "profiler/timeline.h"

namespace taper::detail::profiling {

class Session {
 public:
  using Action = profiler::Action;

  // It leaves the schedule and on_trace_ready to its caller.
  explicit Session(const profiler::Options& options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  // A step that is `numbered` is a range.
  void begin_step(Action action, std::optional<int64_t> numbered);
  // `next` is the action of the step after it. True if a cycle has ended, so that its trace is ready.
  bool end_step(Action next);
  // Pauses or resumes within a step.
  void collect(bool enable);
  bool is_started() const { return action_.has_value(); }
  bool is_recording() const { return recording_ != 0; }

  // It refuses while it records. The result stays whole when the next cycle begins.
  std::shared_ptr<const Timeline> results();
  // Where the latest cycle begins, in the timeline's time.
  double cycle_start() const;
  // Values are JSON.
  void add_metadata(const std::string& key, const std::string& json);
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

 private:
  Detail detail_;
  bool accumulates_;
  int64_t max_events_;
  std::optional<Action> action_;
  bool in_cycle_ = false;
  uint32_t recording_ = 0;
  Mark step_;
  Room room_;
  int threads_ = 1;
  int64_t cycle_start_ = 0;
  std::vector<Recording> recordings_;
  std::shared_ptr<const Timeline> timeline_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace taper::detail::profiling
