// What a kernel may use besides its operands: the threads of the pool.
#pragma once

#include <taper/settings.h>

#include <cstdint>

#include "base/floats.h"
#include "base/function_ref.h"
#include "base/scoped.h"

namespace taper::detail {

inline constexpr int kMaxThreads = 1024;
int checked_threads(int count, int least);

// Lives for a call of a program, or a backward pass. Threads that are in one share the workers equally.
class ThreadScope {
 public:
  // With `threads`, its kernels use that many in place of the process's number.
  explicit ThreadScope(int threads = 0);
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;
  ~ThreadScope();

  // What the turns that this thread is in have asked for, or 0.
  static int threads();

 private:
  DefaultFloats floats_;
  Scoped<int> threads_;
  bool is_outermost_;
};

class Context {
 public:
  // Handing work to another thread costs about as much as this many simple element operations.
  static constexpr int64_t kGrain = 16384;

  Context();
  // For work inside a range of parallel_for.
  static Context serial() { return Context(1); }

  int threads() const { return threads_; }

  // Calls body(begin, end) on ranges that cover [0, count). `cost` is the work of one item, in simple
  // element operations. Beyond one range for each thread, cuts fall on multiples of `granule`. A caller
  // that finds no idle worker, and a nested one, runs the whole range itself. An exception from any range is
  // rethrown here. Long work can be cancelled between ranges.
  void parallel_for(int64_t count, int64_t cost, FunctionRef<void(int64_t, int64_t)> body,
                    int64_t granule = 1) const;

 private:
  explicit Context(int threads) : threads_(threads) {}

  int threads_;
};

}  // namespace taper::detail
