// Autograd for the results of a compiled graph that share memory, with its inputs or with each other.
#pragma once

#include "autograd/tape.h"

namespace taper::detail {

// Makes such results views of one base. A write to one then reaches the history of the others, as it would if
// each operator had been recorded. The results must already have their own history.
void link_shared_results(std::span<const Value> inputs, const TensorList& results);

}  // namespace taper::detail
