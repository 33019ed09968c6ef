#include "base/scaling_model.h"

#include <algorithm>
#include <atomic>

namespace taper::detail {
namespace {

constinit thread_local ScalingModel* current_model = nullptr;

}  // namespace

ScalingModel::ScalingModel() : as_current_(current_model, this) {}

ScalingModel* ScalingModel::current() { return current_model; }

int64_t ScalingModel::elapsed() const {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now() - start_).count();
}

double ScalingModel::time_barrier() {
  constexpr int kJobs = 1000;
  std::vector<double> times;
  Team team;
  for (int round = 0; round < 15; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int job = 0; job < kJobs; ++job) {
      // The caller waits for the worker, or it would run that part itself.
      std::atomic<bool> has_worker_run = false;
      detail::run_job(2, 2, [&](int part, int parts) {
        if (part == parts - 1) has_worker_run = true;
        while (!has_worker_run) {
        }
      });
    }
    times.push_back(
        std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / kJobs);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void ScalingModel::run_job(int parts, const JobPart& body) {
  Job& job = jobs_.emplace_back(Job{0, std::vector<int64_t>(parts)});
  job.start = elapsed();
  int64_t last = job.start;
  for (int part = 0; part < parts; ++part) {
    body(part, parts);
    const int64_t end = elapsed();
    job.part_times[part] = end - last;
    last = end;
  }
}

}  // namespace taper::detail
