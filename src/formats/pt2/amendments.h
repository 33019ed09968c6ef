// Corrections and checks for a graph that was just read, where the export differs from the eager model.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

// Follows each `empty` with `zero_`, so that a graph cannot show what an earlier call left in memory. Returns
// whether the graph has any `empty`.
bool clear_empty_tensors(Graph& graph);

// Refuses a graph that writes to the conjugate of a complex tensor, or reads a conjugate after a write to its
// source. A conjugate is a view in PyTorch but a copy to Taper's optimizer, so the results would differ.
void check_conjugates(const Graph& graph);

// Removes the assertion that `nms` keeps at least two boxes. torchvision tells export to assume so, but the
// eager model works with fewer.
void allow_few_boxes(Graph& graph);

}  // namespace taper::detail
