// Decides from the input alone which results Winograd's method must leave to the plain one.
#pragma once

#include "backends/cpu/kernels/convolution/convolution.h"

namespace taper::detail::cpu {

// A tile's first result.
struct TileCorner {
  int64_t image, y, x;
};

inline constexpr int64_t kMostScreenedTiles = 16;

// Takes one tile for each mask, side by side from `corner` on. It sets bit y * side + x for a result whose
// error could pass 1e-5 of the length of its window times that of its filter, and for one whose window is
// zero, not finite, or dwarfed a thousandfold by a few of its values. `image` has no padding.
void screen_tiles(const Convolution& convolution, const Image& image, int64_t side, const TileCorner& corner,
                  std::span<uint16_t> masks);

}  // namespace taper::detail::cpu
