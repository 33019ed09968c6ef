#include "runtime/benchmark.h"

#include <algorithm>
#include <chrono>

#include "core/backend.h"
#include "runtime/session.h"

namespace taper::detail {
namespace {

double milliseconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

double time_one_run(const Program& program, const Values& inputs) {
  return time_in_milliseconds([&] { run_and_wait(program, inputs); });
}

// One turn of compare_speed(). Its first run only warms the caches, and is not counted.
void time_one_turn(const Program& program, const Values& inputs, std::vector<double>& times) {
  constexpr double kTurnMilliseconds = 60;
  constexpr int kMaxRuns = 1000;
  const auto start = std::chrono::steady_clock::now();
  run_and_wait(program, inputs);
  for (int runs = 1; runs < kMaxRuns; ++runs) {
    times.push_back(time_one_run(program, inputs));
    if (milliseconds_since(start) >= kTurnMilliseconds) break;
  }
}

}  // namespace

void run_and_wait(const Program& program, const Values& inputs) {
  program.session_().run(inputs);
  backend_of(program.device()).synchronize(program.device());
}

double time_in_milliseconds(FunctionRef<void()> body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return milliseconds_since(start);
}

RunTimes::RunTimes(std::vector<double> times) : sorted_(std::move(times)) { std::ranges::sort(sorted_); }

RunTimes time_runs(const Program& program, const Values& inputs, int runs, double seconds,
                   FunctionRef<void(double)> on_progress) {
  constexpr double kMaxRuns = 1'000'000;
  std::vector<double> times;
  const auto start = std::chrono::steady_clock::now();
  for (double done = 0; done < 1;) {
    times.push_back(time_one_run(program, inputs));
    const auto count = static_cast<double>(times.size());
    done = runs > 0 ? count / runs : std::max(milliseconds_since(start) / 1000 / seconds, count / kMaxRuns);
    on_progress(done);
  }
  return RunTimes(std::move(times));
}

SpeedComparison compare_speed(const Program& first, const Program& second, const Values& inputs) {
  constexpr int kTurns = 3;
  std::vector<double> first_times;
  std::vector<double> second_times;
  for (int turn = 0; turn < kTurns; ++turn) {
    time_one_turn(first, inputs, first_times);
    time_one_turn(second, inputs, second_times);
  }
  return {RunTimes(std::move(first_times)).percentile(50), RunTimes(std::move(second_times)).percentile(50)};
}

}  // namespace taper::detail
