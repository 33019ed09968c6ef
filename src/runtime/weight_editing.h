// Steps that the rewrites of a model's layers share, such as quantizing them and giving them adapters.
#pragma once

#include <vector>

#include "graph/exported.h"

namespace taper::detail {

// Calls `body` once for each graph that the model stores, while model.graph is that graph. `training` says
// that it is the separate graph of training mode.
void for_each_mode(Exported& model, FunctionRef<void(bool training)> body);

// Appends a call with one tensor as its result, and returns that result. `dynamic_dims` is as for
// Graph::add_tensor().
Tensor append_node(Graph& graph, Node node, uint64_t dynamic_dims, const std::string& module);

// Returns, for each weight, whether the graph of either mode reads it.
std::vector<bool> find_read_weights(Exported& model);
// Drops the weights that were read before a rewrite, and are not now. Those that were never read stay, such
// as the counters that training adds to.
void drop_unread_weights(Exported& model, const std::vector<bool>& was_read);

}  // namespace taper::detail
