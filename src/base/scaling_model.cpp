#include "base/scaling_model.h"

#include <chrono>

namespace taper::detail {
namespace {

constinit thread_local ScalingModel* current_model = nullptr;

int64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

ScalingModel::ScalingModel() : as_current_(current_model, this) {}

ScalingModel* ScalingModel::current() { return current_model; }

void ScalingModel::run_job(int parts, const JobPart& body) {
  Job& job = jobs_.emplace_back(Job{0, std::vector<int64_t>(parts)});
  job.start = now();
  int64_t last = job.start;
  for (int part = 0; part < parts; ++part) {
    body(part, parts);
    const int64_t end = now();
    job.part_times[part] = end - last;
    last = end;
  }
}

}  // namespace taper::detail
