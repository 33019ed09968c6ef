// Models that were exported with calls of vmap or jvp in them. PyTorch records where each transform begins
// and ends, and between those the calls for one example, or without tangents. Running the transforms over
// those nodes gives a plain graph.
#pragma once

#include <set>
#include <string>

#include "graph/graph.h"

namespace taper::detail {

// The operator that stands for one of PyTorch's markers until lower_transforms() removes it. `target` is a
// node's target, in the form "aten::_make_dual" if it is an operator. Null if the target is no marker.
const Op* find_transform_marker(std::string_view target);

// Replaces the markers, and the nodes between them, by the calls that the transforms make. It adds the
// names of the operators that they call to `operators`.
void lower_transforms(Graph& graph, std::set<std::string>& operators);

}  // namespace taper::detail
