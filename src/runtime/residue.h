// What packing loses of a float32 weight, from which the weight is made again bit for bit.
#pragma once

#include <array>

#include "graph/exported.h"

namespace taper::detail {

// Packing multiplies each row by a scale, where it folds in a batch norm. Dividing by that scale again comes
// within one unit in the last place, so two bits for each element say which way. The few elements that this
// misses, such as subnormal ones, are kept whole.
class Residue {
 public:
  // `weight` is dense, and with a `scale` each of its rows is. The first row's scale is at `first`. It gives
  // nothing if too many elements would have to be kept.
  static std::optional<Residue> of(const Tensor& weight, const Tensor& scale, int64_t first);

  // `weight` holds the packed values, and then its own again.
  void apply(const Tensor& weight) const noexcept;

 private:
  static constexpr int64_t kBlock = 64;
  using Nudges = std::array<uint8_t, kBlock / 4>;

  static bool find_nudges(const float* block, float scale, Nudges& nudges);

  std::vector<float> scales_;
  std::vector<Nudges> nudges_;                   // Each row starts a new block.
  std::vector<std::pair<int64_t, float>> kept_;  // By place in memory.
};

}  // namespace taper::detail
