// What train() and eval() do to an exported model.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

// Refuses an evaluation that would stay random.
Graph graph_in_mode(const Exported& model, bool training);

inline const Signature& signature_in_mode(const Exported& model, bool training) {
  return training && model.training ? model.training->signature : model.signature;
}

// Refuses a training that would not be the original module's.
void check_mode(const Exported& model, bool training);
// Refuses a call whose gradients would not be the original module's. `requires_grad` is asked about an input
// of the graph, by its index.
void check_gradients(const Exported& model, bool training, FunctionRef<bool(size_t)> requires_grad);

}  // namespace taper::detail
