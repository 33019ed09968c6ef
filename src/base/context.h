// What a kernel may use besides its operands: the threads of the pool.
#pragma once

#include <taper/settings.h>

#include <cstdint>

#include "base/function_ref.h"

namespace taper::detail {

class Context {
 public:
  // Handing work to another thread costs about as much as this many simple element operations.
  static constexpr int64_t kGrain = 16384;

  Context() = default;
  // For work inside a range of parallel_for.
  static Context serial() { return Context(1); }

  int threads() const { return threads_; }

  // Calls body(begin, end) on ranges that cover [0, count). `cost` is the work of one item, in simple
  // element operations. Beyond one range for each thread, cuts fall on multiples of `granule`. A caller
  // that finds the pool busy, as a nested one does, runs the whole range itself. An exception from any
  // range is rethrown here.
  void parallel_for(int64_t count, int64_t cost, FunctionRef<void(int64_t, int64_t)> body,
                    int64_t granule = 1) const;

 private:
  explicit Context(int threads) : threads_(threads) {}

  int threads_ = get_num_threads();
};

}  // namespace taper::detail
