// Changes that every graph gets as it is read, where the export says something else than eager means.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

// Follows each `empty` with `zero_`, so that a graph cannot show what an earlier call left in memory. Returns
// whether it has any.
bool clear_empty_tensors(Graph& graph);

// Refuses a graph that writes to the conjugate of a complex tensor, or reads one after a write to its source.
// That is a view in PyTorch, and a copy to the optimizer.
void check_conjugates(const Graph& graph);

// torchvision tells export that `nms` keeps at least two boxes, so the graph asserts that. Eager needs none.
void allow_few_boxes(Graph& graph);

}  // namespace taper::detail
