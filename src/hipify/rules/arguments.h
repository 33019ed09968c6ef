// The rule for the few functions whose HIP form takes an argument differently from the CUDA form.
#pragma once

#include "hipify/rules/editor.h"

namespace taper::detail::hipify {

// `i` is a CUDA function's name. If the function is one of those few, this edits the arguments of the call.
void adapt_arguments(Editor& editor, size_t i);

}  // namespace taper::detail::hipify
