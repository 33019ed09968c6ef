// Draws from the distributions that Boost.Random has. They stand apart because its headers bring streams
// along.
#pragma once

#include <cstdint>

#include "base/function_ref.h"

namespace taper::detail::cpu {

enum class Distribution : uint8_t {
  poisson,   // At rate `a`, which is positive.
  binomial,  // Of `a` trials, each with probability `b`.
  gamma,     // Of shape `a`.
};

double sample(Distribution distribution, double a, double b, FunctionRef<uint64_t()> bits);

}  // namespace taper::detail::cpu
