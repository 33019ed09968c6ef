// Decides from the input alone which results Winograd's method must leave to the plain one.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/convolution/convolution.h"

namespace taper::detail::cpu {

// The position of a tile's first result in the output.
struct TileCorner {
  int64_t image;
  int64_t y;
  int64_t x;
};

inline constexpr int64_t kMaxScreenedTiles = 16;

// Screens one tile for each mask, side by side from `corner` on. `image` has no padding. In a tile's mask,
// bit y * side + x is set if the result at that position has
//   - an error that could pass 1e-5 of the norm of its window times the norm of its filter; or
//   - a window that is zero or not finite; or
//   - a window in which a few values are a thousand times larger than the rest.
void screen_tiles(const Convolution& convolution, const Image& image, int64_t side, const TileCorner& corner,
                  std::span<uint16_t> masks);

}  // namespace taper::detail::cpu
