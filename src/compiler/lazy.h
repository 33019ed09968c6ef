// Lazy tracing, which is how taper.compile works.
//
// The user's code runs on every call, but its operators are only recorded. When the code needs data, or ends,
// the recorded graph runs. It is compiled once, and cached by its operators, shapes and constants. A branch
// or a size that has changed thus makes another graph, and there are no guards that could be missed.
//
// Work that would not repay its recording runs at once: operators on small tensors, and code whose gradient
// is differentiated again. A memory budget, or TAPER_COMPILE_ALL=1, records that work too.
#pragma once

#include "compiler/recorded_graphs.h"

namespace taper::detail {

class LazyCompiler {
 public:
  // `budget` is the memory budget for the activations that are saved for gradients. See partition().
  explicit LazyCompiler(double budget);

  // Runs `body` with lazy tracing. By the end, every tensor that is still alive has its data and its autograd
  // history.
  void run(FunctionRef<void()> body);
  // How many graphs have been compiled so far.
  int64_t compilations() const { return graphs_.compilations(); }

 private:
  double budget_;
  int64_t min_elements_;  // A recording starts at an operator with an argument of this size. 0 records all.
  RecordedGraphs graphs_;
};

// Whether lazy tracing is this thread's only mode, and would run an operator on these two tensors at once.
// The caller may then turn the mode off for that operator, which saves boxing its arguments.
bool would_skip_recording(const Tensor& a, const Tensor& b);

}  // namespace taper::detail
