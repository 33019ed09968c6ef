// Drawing from a Generator.
#pragma once

#include <array>
#include <span>

#include "base/mutex.h"
#include "core/tensor.h"

namespace taper::detail {

// The 64-bit Mersenne Twister. It gives the sequence of std::mt19937_64, whose state has no form that is the
// same in every standard library, as a checkpoint needs.
struct RandomEngine {
  static constexpr size_t kWords = 312;

  void seed(uint64_t value);
  uint64_t operator()();
  // The same as a call for each.
  void fill(std::span<uint64_t> out);

  std::array<uint64_t, kWords> words;
  uint64_t next;  // The oldest word.
};

struct RandomState {
  Mutex mutex;
  RandomEngine engine;
};

// The state from which this thread's next default draw comes.
RandomEngine default_engine();

// Holds the given generator, or the default one, for one operator. The standard fixes the engine's
// sequence but not its distributions, so those are written here and a seed means the same everywhere.
class Draws {
 public:
  static constexpr int64_t kBlock = 512;

  explicit Draws(const std::optional<Generator>& generator);

  // In [0, 1), with only `bits` bits set so that a narrower float holds it exactly.
  double uniform(int bits = 53) {
    return std::ldexp(static_cast<double>(state_.engine() >> (64 - bits)), -bits);
  }
  // The same as a call for each. The count is at most kBlock.
  void fill_uniform(std::span<double> out, int bits = 53);
  double normal();
  // In [0, count).
  uint64_t below(uint64_t count);
  uint64_t bits() { return state_.engine(); }

 private:
  RandomState& state_;
  std::lock_guard<Mutex> lock_;
};

}  // namespace taper::detail
