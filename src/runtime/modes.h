// What train() and eval() do to an exported graph.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

// The graph for the mode that it was not exported in. Refuses an evaluation that would stay random.
Graph in_other_mode(const Exported& model);
// How training would differ from the original module's, or nothing.
std::string training_caveat(const Exported& model);

}  // namespace taper::detail
