// Optimizing eager code, forward and backward.
#pragma once

#include <taper/autograd.h>

namespace taper {

// Returns a function that computes what `function` computes, but faster. `function` still runs on every call.
// Its operators are recorded into graphs, which are optimized as a loaded program is, and cached.
//
// `memory_budget` is the fraction of the activations to save for the backward pass, which computes the rest
// again. The budget also applies to programs that `function` calls.
TensorFunction compile(TensorFunction function, double memory_budget = 1);

}  // namespace taper
