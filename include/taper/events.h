// The kinds of event in a profile, and how to mark a part of your own code as an event.
#pragma once

#include <cstdint>
#include <string_view>

namespace taper {

namespace detail {
// The position, in a thread's log, of an event that has begun.
struct Mark {
  void* log = nullptr;
  uint32_t recording = 0, index = 0;
};
}  // namespace detail

namespace profiler {

// What an event of a profile stands for.
enum class Kind : uint8_t {
  op,           // An operator that was called eagerly, or by the interpreter.
  kernel,       // A kernel call of an optimized program, which may stand for many operators.
  program,      // A call of a program, or of a compiled function's graph.
  compilation,  // Loading, optimizing or planning a program.
  backward,     // One step of a backward pass.
  range,        // A range from record_function(), or a step of a schedule.
  python,       // A call of a Python function.
  allocation,   // An allocation or a release of memory.
  device,       // Work on a GPU, which has no CPU time.
};

// A named range in the profile. It lasts from construction until end() or destruction.
class RecordFunction {
 public:
  // Begins the range. A range cannot be copied.
  explicit RecordFunction(std::string_view name);
  RecordFunction(const RecordFunction&) = delete;
  RecordFunction& operator=(const RecordFunction&) = delete;
  ~RecordFunction() { end(); }

  // Ends the range early. Any thread may call it.
  void end();

 private:
  detail::Mark mark_;
};

// Begins a named range, which lasts as long as the result.
[[nodiscard]] inline RecordFunction record_function(std::string_view name) { return RecordFunction(name); }

}  // namespace profiler
}  // namespace taper
