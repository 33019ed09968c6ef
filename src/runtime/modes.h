// What train() and eval() do to an exported model.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

// Returns the model's graph for training or eval mode. It throws if the graph of eval mode would stay random.
Graph graph_in_mode(const Exported& model, bool training);
// Sets the flags of the chosen nodes, in a copy of the model's main graph, to those of the other mode.
void switch_mode(Graph& graph, const Exported& model, FunctionRef<bool(const Node&)> is_switched);

inline const Signature& signature_in_mode(const Exported& model, bool training) {
  return training && model.training ? model.training->signature : model.signature;
}

// Throws if `training` is set and the export has lost a part of the original module's training mode.
void check_mode(const Exported& model, bool training);
// Throws if a call would give gradients that differ from the original module's. `requires_grad` takes the
// index of an input of the graph.
void check_gradients(const Exported& model, bool training, FunctionRef<bool(size_t)> requires_grad);

}  // namespace taper::detail
