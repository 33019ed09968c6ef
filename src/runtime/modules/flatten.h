// Making one model of a program and the modules that the user has put into it, so that it can be saved.
#pragma once

#include "runtime/modules/changes.h"
#include "runtime/session.h"

namespace taper::detail {

// Throws if the tree has something that no graph can hold, such as a hook.
void check_can_flatten(const FrontModule& root, const Changes& changes);

// Returns a model in which each live module's calls are traced into the graphs of both modes. Its modules and
// weights are those of `root`, and the weights are the user's tensors.
Exported flatten(const ProgramSession& session, const ModuleTree& tree, const Front& front,
                 const FrontModule& root, const Changes& changes,
                 const std::map<size_t, Shape>& input_shapes);

// Returns the signature with other shapes for the examples of some inputs, by their indices.
Signature with_input_shapes(Signature signature, const std::map<size_t, Shape>& shapes);

}  // namespace taper::detail
