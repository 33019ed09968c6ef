// Draws from the distributions that need rejection sampling. They have a file of their own because the
// headers of Boost.Random include the iostreams, which are slow to compile.
#pragma once

#include <cstdint>

#include "base/function_ref.h"

namespace taper::detail::cpu {

enum class Distribution : uint8_t {
  poisson,    // The rate is `a`, which must be positive.
  binomial,   // There are `a` trials, each with probability `b`.
  gamma,      // The shape is `a`, and the scale is 1.
  log_gamma,  // The logarithm of that, which does not underflow.
  von_mises,  // The concentration is `a`, and the location is 0.
};

// Draws one value. `bits` returns 64 random bits on each call.
double sample(Distribution distribution, double a, double b, FunctionRef<uint64_t()> bits);

}  // namespace taper::detail::cpu
