// Runs the packing nodes of a graph, for callers that must keep track of what was packed.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "graph/exported.h"

namespace taper::detail {

// Returns the weights that a pack_weight or pack_words node packs.
TensorList weights_of_packing(const Node& packing);

// Returns the dtype as which the node packs its weights, unless it also scales or transforms them.
std::optional<DType> plain_dtype_of_packing(const Node& packing);

// Returns where each weight lies in `packed`, which holds their rows one weight after another.
std::vector<Tiling> tilings_of(const TensorList& weights, const Tensor& packed);

// Returns a key that is equal for nodes that pack the same weights in the same way. Such nodes share one
// result.
std::string packing_key(const Node& packing);

// It is called with a packing node and its result, on the thread that ran the node.
using AfterPacking = std::function<void(const Node&, const Tensor&)>;

// Does what pack_weights() does, but only for the chosen nodes. It returns the weights and the result of each
// packing that it ran.
std::vector<std::pair<TensorList, Tensor>> pack_chosen_weights(Graph& graph,
                                                               FunctionRef<bool(const Node&)> is_chosen,
                                                               const AfterPacking& after = {});

}  // namespace taper::detail
