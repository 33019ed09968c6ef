// What packing loses of a float32 weight. With it, the weight can be rebuilt bit for bit from its packed
// form.
#pragma once

#include <array>

#include "graph/exported.h"

namespace taper::detail {

// Packing multiplies each row by a scale where it folds in a batch norm. Dividing by that scale again comes
// within one unit in the last place of the original, so two bits for each element say which way to nudge it.
// The few elements that this misses, such as subnormal ones, are kept whole.
class Residue {
 public:
  // `weight` must be dense. With a `scale`, each of its rows must be too, and row i has the scale `first +
  // i`. Returns nothing if too many elements would have to be kept whole.
  static std::optional<Residue> of(const Tensor& weight, const Tensor& scale, int64_t first);

  // Whether packing lost nothing.
  bool is_empty() const { return scales_.empty() && kept_.empty(); }
  // Turns the unpacked values in `weight` into the original ones.
  void apply(const Tensor& weight) const noexcept;

 private:
  static constexpr int64_t kBlock = 64;
  // Two bits for each element of a block. Byte i has those of elements i, i + 16, i + 32 and i + 48.
  using Nudges = std::array<uint8_t, kBlock / 4>;

  static bool find_nudges(const float* block, float scale, Nudges& nudges);

  std::vector<float> scales_;
  std::vector<Nudges> nudges_;                   // Each row starts a new block.
  std::vector<std::pair<int64_t, float>> kept_;  // Elements that are kept whole, with their offsets.
};

}  // namespace taper::detail
