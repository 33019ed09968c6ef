// The kinds of event in a profile, and marking a stretch of your own code as one.
#pragma once

#include <cstdint>
#include <string_view>

namespace taper {

namespace detail {
// An event that has begun, in a thread's log.
struct Mark {
  void* log = nullptr;
  uint32_t recording = 0, index = 0;
};
}  // namespace detail

namespace profiler {

enum class Kind : uint8_t {
  op,           // An operator that was called eagerly, or interpreted.
  kernel,       // A call in a plan, which may stand for many operators.
  program,      // A call of a program, or of a compiled function's graph.
  compilation,  // Loading, optimizing or planning.
  backward,     // A step of a backward pass.
  range,        // From record_function(), or a step of a schedule.
  python,       // A call of a Python function.
  allocation,   // Or a release.
  device,       // Work on a device, which has no CPU time.
};

// A range from its construction until end(), or else its destruction. Any thread may end it.
class RecordFunction {
 public:
  explicit RecordFunction(std::string_view name);
  RecordFunction(const RecordFunction&) = delete;
  RecordFunction& operator=(const RecordFunction&) = delete;
  ~RecordFunction() { end(); }

  void end();

 private:
  detail::Mark mark_;
};

[[nodiscard]] inline RecordFunction record_function(std::string_view name) { return RecordFunction(name); }

}  // namespace profiler
}  // namespace taper
