// Measures how work would divide among more cores than the machine has. bench/scaling.py uses it.
#pragma once

#include <cstdint>
#include <vector>

#include "base/thread_pool.h"

namespace taper::detail {

// While this object lives, its thread runs the parts of each job itself, one after the other, and times them.
// A job has as many parts as the Context has threads.
class ScalingModel {
 public:
  // The times are nanoseconds of std::chrono::steady_clock.
  struct Job {
    int64_t start;
    std::vector<int64_t> part_times;
  };

  ScalingModel();

  // Returns the calling thread's model, or null.
  static ScalingModel* current();

  void run_job(int parts, const JobPart& body);
  const std::vector<Job>& jobs() const { return jobs_; }

 private:
  Scoped<ScalingModel*> as_current_;
  std::vector<Job> jobs_;
};

}  // namespace taper::detail
