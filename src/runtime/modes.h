// What train() and eval() do to an exported graph.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

// Refuses an evaluation that would stay random.
Graph graph_in_mode(const Exported& model, bool training);
// How training would differ from the original module's, or nothing.
std::string training_caveat(const Exported& model);

}  // namespace taper::detail
