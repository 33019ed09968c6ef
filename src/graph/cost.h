// What one run of a graph costs at its examples' sizes, from shapes alone.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

struct Cost {
  // Of matrix products, convolutions and attention. A block of control flow counts once.
  double flops = 0;
  // The most that intermediate values hold at one time.
  int64_t peak_bytes = 0;
};

Cost estimate_cost(const Graph& graph);

// Of the operators that `work` calls on this thread.
double count_flops(FunctionRef<void()> work);

}  // namespace taper::detail
