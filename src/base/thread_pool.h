// Jobs on the process's worker threads. Kernels use them through Context.
#pragma once

#include <array>
#include <cstdint>

#include "base/context.h"
#include "base/prefetch.h"

namespace taper::detail {

// Runs part number `part` of a job that has been divided among `parts` threads. It must not throw.
using JobPart = FunctionRef<void(int part, int parts)>;

// Divides `body` among at most `wanted` threads, the calling one included, and returns when all parts are
// done. `pool_size` is the number of threads that all callers may use together.
void run_job(int wanted, int pool_size, const JobPart& body);

// While this object lives, its thread keeps the workers that its jobs borrow. So each part of every job goes
// to the same worker, whose cache holds what that part wrote last. The team shrinks when other callers
// arrive. A Team inside another one on the same thread does nothing.
class Team {
 public:
  Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  // Tells this thread's team, if it has one, which weight a later job will read in equal parts. A thread that
  // has finished its part of a job prefetches its part of that weight, so memory is busy while threads wait.
  static void expect(AddressRange weight);

  // For run_job().
  void run(int wanted, int pool_size, const JobPart& body);
  // For the child of a fork, which has no workers.
  void forget_workers() { size_ = 0; }

 private:
  void shrink_to(int size);
  void grow_to(int size, int pool_size);

  bool is_outermost_;
  int size_ = 0;
  AddressRange expected_;
  std::array<int16_t, kMaxThreads> members_;  // Indices of workers.
};

}  // namespace taper::detail
