// The values of the `method` argument of the operator taper::resize.
#pragma once

#include <cstdint>

namespace taper::detail {

enum class ResizeMethod : uint8_t {
  nearest,
  nearest_exact,
  nearest_by_size,  // Like `nearest`, but ignores the scale where the size stays the same or doubles.
  linear,
  cubic,
  linear_antialiased,
  cubic_antialiased
};

// `nearest` acts as `nearest_by_size` if the output's height and width add up to at most this.
inline constexpr int64_t kMaxResizedBySize = 128;

}  // namespace taper::detail
