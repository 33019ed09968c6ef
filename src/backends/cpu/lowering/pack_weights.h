// Packing weights on behalf of those who keep track of what was packed.
#pragma once

#include <functional>

#include "graph/graph.h"

namespace taper::detail {

// Equal for nodes that pack the same weights in the same way. Only the first of them is run.
std::string packing_key(const Node& node);

// It is given a packing's node and result, on the thread that ran it.
using AfterPacking = std::function<void(const Node&, const Tensor&)>;

// As pack_weights(), for some. It returns the weights of each packing, with its result.
std::vector<std::pair<TensorList, Tensor>> pack_chosen_weights(Graph& graph,
                                                               FunctionRef<bool(const Node&)> is_chosen,
                                                               const AfterPacking& after = {});

}  // namespace taper::detail
