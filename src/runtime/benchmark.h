// Timing a program.
#pragma once

#include <taper/program.h>

#include <vector>

#include "base/function_ref.h"
#include "core/value.h"

namespace taper::detail {

// Runs one call, and waits until the program's device has finished it.
void run_and_wait(const Program& program, const Values& inputs);

// The milliseconds that `body` takes.
double time_in_milliseconds(FunctionRef<void()> body);

// The times of several runs, in milliseconds.
class RunTimes {
 public:
  // There must be at least one time.
  explicit RunTimes(std::vector<double> times);

  size_t size() const { return sorted_.size(); }
  // 0 gives the minimum, and 50 the median.
  double percentile(size_t percent) const { return sorted_[(sorted_.size() - 1) * percent / 100]; }

 private:
  std::vector<double> sorted_;
};

// Times `runs` calls. If `runs` is 0, it times as many calls as fit in `seconds`, and at least one. After
// each call, `on_progress` is told the fraction of the work that is done.
RunTimes time_runs(const Program& program, const Values& inputs, int runs, double seconds,
                   FunctionRef<void(double)> on_progress);

// Median times in milliseconds.
struct SpeedComparison {
  double first;
  double second;
};

// Times two programs on the same inputs, for about a third of a second. The programs take turns, so that a
// slow spell of the machine falls on both.
SpeedComparison compare_speed(const Program& first, const Program& second, const Values& inputs);

}  // namespace taper::detail
