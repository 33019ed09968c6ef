// The random number engine behind a Generator, and drawing numbers from it.
#pragma once

#include <array>
#include <span>

#include "base/mutex.h"
#include "core/tensor.h"

namespace taper::detail {

// The 64-bit Mersenne Twister. It gives the same sequence as std::mt19937_64. That class is not used because
// its state has no format that all standard libraries share, and checkpoints store the state.
struct RandomEngine {
  static constexpr size_t kWords = 312;

  void seed(uint64_t value);
  uint64_t operator()();
  // Gives the same numbers as one call for each element, but faster.
  void fill(std::span<uint64_t> out);

  std::array<uint64_t, kWords> words;
  uint64_t next;  // The index of the oldest word, which the next draw replaces.
};

struct RandomState {
  Mutex mutex;
  RandomEngine engine;
  uint64_t initial_seed = 0;
};

// A copy of the engine that this thread's next draw without a generator would use.
RandomEngine default_engine();

// Locks the given generator, or the default one, for the duration of an operator. The C++ standard fixes the
// engine's sequence but not its distributions, so those are written here, and a seed means the same
// everywhere.
class Draws {
 public:
  static constexpr int64_t kBlock = 512;

  explicit Draws(const std::optional<Generator>& generator);

  // A number in [0, 1) with `bits` significant bits, so that a float of that precision holds it exactly.
  double uniform(int bits = 53) {
    return std::ldexp(static_cast<double>(state_.engine() >> (64 - bits)), -bits);
  }
  // Gives the same numbers as uniform(), for up to kBlock elements.
  void fill_uniform(std::span<double> out, int bits = 53);
  double normal();
  // An integer in [0, count).
  uint64_t below(uint64_t count);
  uint64_t bits() { return state_.engine(); }

 private:
  RandomState& state_;
  std::lock_guard<Mutex> lock_;
};

}  // namespace taper::detail
