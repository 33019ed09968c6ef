// Making a traced graph take other sizes than those that it was traced with.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

// Returns a graph that takes `arguments`, with their dynamic sizes. `trace` returns the graph for tensors of
// fixed sizes, and throws if it does not take them. It is called with the examples' sizes first, and then
// with others. This throws if the graphs differ in anything but integers that are products of the dynamic
// sizes, or linear in one of them.
Graph trace_with_dynamic_sizes(const TensorList& arguments, FunctionRef<Graph(const TensorList&)> trace);

}  // namespace taper::detail
