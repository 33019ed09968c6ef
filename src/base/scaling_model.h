// Measures how work would divide among more cores than the machine has. bench/thread_scaling.py uses it.
#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

#include "base/thread_pool.h"

namespace taper::detail {

// While this object lives, its thread runs the parts of each job itself, one after the other, and times them.
// A job has as many parts as the Context has threads.
class ScalingModel {
 public:
  // All times are in nanoseconds, and count from the making of the model.
  struct Job {
    int64_t start;
    std::vector<int64_t> part_times;
  };

  ScalingModel();

  // Returns the calling thread's model, or null.
  static ScalingModel* current();

  // Returns the time that it really takes to hand a part to another thread and to learn that it is done.
  static double time_barrier();

  int64_t elapsed() const;
  void run_job(int parts, const JobPart& body);
  const std::vector<Job>& jobs() const { return jobs_; }

 private:
  Scoped<ScalingModel*> as_current_;
  std::vector<Job> jobs_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace taper::detail
