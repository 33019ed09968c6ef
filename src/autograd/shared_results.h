// The results of one step that share memory, with its inputs or with each other.
#pragma once

#include "autograd/tape.h"

namespace taper::detail {

// Makes such results views of one base, so that a write to one reaches the others' history, as it would have
// if each operator had been recorded. The results have their own history already.
void link_shared_results(std::span<const Value> inputs, const TensorList& results);

}  // namespace taper::detail
