// Draws from the distributions that Boost.Random provides. They have a file of their own because Boost's
// headers include the iostreams, which are slow to compile.
#pragma once

#include <cstdint>

#include "base/function_ref.h"

namespace taper::detail::cpu {

enum class Distribution : uint8_t {
  poisson,   // The rate is `a`, which must be positive.
  binomial,  // There are `a` trials, each with probability `b`.
  gamma,     // The shape is `a`, and the scale is 1.
};

// Draws one value. `bits` returns 64 random bits on each call.
double sample(Distribution distribution, double a, double b, FunctionRef<uint64_t()> bits);

}  // namespace taper::detail::cpu
