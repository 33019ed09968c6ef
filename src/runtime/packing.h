// Which weights can be held in packed form alone, and what a .taper file keeps of the optimizer's work.
#pragma once

#include "formats/packed/packed_file.h"

namespace taper::detail {

// Equal where an optimized graph means the same, and its weights are packed as the kernels want them.
std::string optimizer_fingerprint();

// Whether the node moves its weights' elements without converting them. It may still scale them.
bool keeps_elements(const Node& packing);

// The results of those packings that are reversible, and whose weights then need not be held in any other
// form. `is_weight` tells a weight's storage from a folded constant's, and `plain` must stay as they are.
std::set<Symbol> packings_that_replace_weights(const Graph& graph,
                                               FunctionRef<bool(const Node&)> is_reversible,
                                               FunctionRef<bool(const Storage*)> is_weight,
                                               std::set<const Storage*> plain);

// Where each of the weights lies in what they were packed into.
std::vector<Tiling> tilings_of(const TensorList& weights, const Tensor& packed);

// `graph` is optimized, and its weights are not yet packed. It packs those that need not then be stored
// twice, and leaves the others to be packed at load.
OptimizedForFile pack_for_file(Graph graph, const Exported& model, const std::set<const Storage*>& state);

}  // namespace taper::detail
