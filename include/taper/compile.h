// Optimizing eager code, forward and backward.
#pragma once

#include <taper/autograd.h>

namespace taper {

// The result gives what `function` gives. It runs `function` on every call, but gathers its operators into
// graphs that are optimized like a program's. Of the activations that would be saved for the backward pass,
// about the share `memory_budget` is kept, and the rest is computed again. That holds for programs that
// `function` calls too.
TensorFunction compile(TensorFunction function, double memory_budget = 1);

}  // namespace taper
