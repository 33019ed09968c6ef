// The 16-bit floats.
#include "base/numbers.h"

#include <gtest/gtest.h>

#include <cmath>

namespace taper::detail {
namespace {

// Each value converts back to itself, and the midpoint between two neighbours rounds to the even one.
template <class Half>
void check_every_value() {
  for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    const auto value = static_cast<float>(Half{static_cast<uint16_t>(bits)});
    if (std::isnan(value)) {
      EXPECT_TRUE(std::isnan(static_cast<float>(Half::from(value))));
      continue;
    }
    ASSERT_EQ(Half::from(value).bits, bits);
    const auto next = static_cast<float>(Half{static_cast<uint16_t>(bits + 1)});
    if (!std::isfinite(value) || !std::isfinite(next)) continue;
    const float middle = value + (next - value) / 2;
    ASSERT_EQ(Half::from(middle).bits, bits + bits % 2);
    ASSERT_EQ(Half::from(std::nextafter(middle, next)).bits, bits + 1);
  }
}

TEST(Halves, RoundToNearestEven) {
  check_every_value<Float16>();
  check_every_value<BFloat16>();
  EXPECT_EQ(static_cast<float>(Float16::from(65519)), 65504);
  EXPECT_TRUE(std::isinf(static_cast<float>(Float16::from(65520))));
}

}  // namespace
}  // namespace taper::detail
