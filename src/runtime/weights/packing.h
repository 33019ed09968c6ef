// Which weights can be held in packed form alone, and what a .taper file keeps of the optimizer's work.
#pragma once

#include "formats/packed/packed_file.h"

namespace taper::detail {

// Returns a text that names the optimizer and the kernels. A file's optimized graph is used only if the file
// has the same fingerprint, as otherwise its operators or its packed layouts may mean something else.
std::string optimizer_fingerprint();

// Whether a packing node moves its weights' elements without converting them. It may still scale them.
bool keeps_elements(const Node& packing);

// Returns the results of the packing nodes whose weights need not be held in any other form. Such a node is
// reversible, and nothing else reads its weights. `is_weight` tells a weight's storage from a folded
// constant's. The storages in `plain` must stay unpacked in any case.
std::set<Symbol> packings_that_replace_weights(const Graph& graph,
                                               FunctionRef<bool(const Node&)> is_reversible,
                                               FunctionRef<bool(const Storage*)> is_weight,
                                               std::set<const Storage*> plain);

// Takes an optimized graph whose weights are not yet packed. A weight is packed now if the file can then
// leave out its plain form. The other weights are left to be packed at load, so that none is stored twice.
OptimizedForFile pack_for_file(Graph graph, const Exported& model, const std::set<const Storage*>& state);

}  // namespace taper::detail
