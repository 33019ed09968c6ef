// The thread pool, as kernels and their callers see it. thread_pool.cpp has the workers, and context.cpp
// divides work among them.
#pragma once

#include <taper/settings.h>

#include <cstdint>
#include <optional>

#include "base/floats.h"
#include "base/function_ref.h"
#include "base/scoped.h"

namespace taper::detail {

inline constexpr int kMaxThreads = 1024;
// Returns `count`, or throws unless it is from `min` to kMaxThreads.
int checked_threads(int count, int min);

// Marks the thread as a caller of the pool, for one call of a program or one backward pass. The threads that
// are inside a ThreadScope at the same time share the workers equally.
class ThreadScope {
 public:
  // If `threads` is not 0, the kernels in this scope use that many threads instead of get_num_threads().
  explicit ThreadScope(int threads = 0);
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;
  ~ThreadScope();

  // The number of threads that the enclosing scopes have asked for, or 0 if none has.
  static int threads();

 private:
  DefaultFloats floats_;
  Scoped<int> threads_;
  bool is_outermost_;
};

// The items from `begin` up to `end`.
struct ItemRange {
  int64_t size() const { return end - begin; }

  int64_t begin;
  int64_t end;
};

// Gives one thread its next range of items, or nothing once all items have been given out. A thread's own
// part comes first and in order. Then come ranges from the ends of the slower threads' parts.
using NextRange = FunctionRef<std::optional<ItemRange>()>;

// Calls body(item) for each item of each range that the thread gets.
template <class Body>
void for_each_item(NextRange next_range, Body body) {
  while (const std::optional<ItemRange> range = next_range()) {
    for (int64_t item = range->begin; item < range->end; ++item) body(item);
  }
}

// What a kernel may use besides its operands: a number of threads.
class Context {
 public:
  // Handing work to another thread costs about as much as this many simple element operations.
  static constexpr int64_t kGrain = 16384;

  Context();
  // A context with one thread, for work that already runs inside a parallel_for().
  static Context serial() { return Context(1); }

  int threads() const { return threads_; }

  // Returns how many threads that much work is worth. `cost` is the work of one item, in simple element
  // operations.
  int threads_for(int64_t count, int64_t cost) const;

  // Calls body(begin, end) on ranges that cover [0, count). A nested call runs all the work on the calling
  // thread, and so does a call that finds no idle worker. An exception from any range is rethrown here. Long
  // work can be cancelled between ranges.
  void parallel_for(int64_t count, int64_t cost, FunctionRef<void(int64_t, int64_t)> body) const;

  // The same for work with state that is costly to make, such as a packed operand. It calls `body` once for
  // each thread, which must take ranges until there are none.
  void share(int64_t count, int64_t cost, FunctionRef<void(NextRange)> body) const;

 private:
  explicit Context(int threads) : threads_(threads) {}

  int threads_;
};

}  // namespace taper::detail
