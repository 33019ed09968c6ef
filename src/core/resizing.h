// The `method` of taper::resize.
#pragma once

#include <cstdint>

namespace taper::detail {

enum class ResizeMethod : uint8_t {
  nearest,
  nearest_exact,
  nearest_by_size,  // It ignores the scale where the size stays or doubles.
  linear,
  cubic,
  linear_antialiased,
  cubic_antialiased
};

// Up to this sum of an output's height and width, `nearest` is `nearest_by_size`.
inline constexpr int64_t kMostResizedBySize = 128;

}  // namespace taper::detail
