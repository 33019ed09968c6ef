// Drawing from a Generator.
#pragma once

#include <mutex>
#include <random>

#include "core/tensor.h"

namespace taper::detail {

struct RandomState {
  std::mutex mutex;
  std::mt19937_64 engine;
};

// Holds the given generator, or the default one, for one operator. The standard fixes the engine's
// sequence but not its distributions, so those are written here and a seed means the same everywhere.
class Draws {
 public:
  explicit Draws(const std::optional<Generator>& generator);

  // In [0, 1), with only `bits` bits set so that a narrower float holds it exactly.
  double uniform(int bits = 53) {
    return std::ldexp(static_cast<double>(state_.engine() >> (64 - bits)), -bits);
  }
  double normal();
  // In [0, count).
  uint64_t below(uint64_t count);

 private:
  RandomState& state_;
  std::lock_guard<std::mutex> lock_;
};

}  // namespace taper::detail
