// How quantized integers stand for floats.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace taper::detail {

// In a 4-bit weight, this many neighbours in a row share one scale. Saved programs rely on the number.
inline constexpr int64_t kInt4Group = 32;

// What the signed 4-bit values from -8 to 7 stand for, in units of their group's scale.
using Int4Levels = std::array<int8_t, 16>;
// The even levels are the values themselves. The uneven ones lie from -64 to 63, and are closer together near
// 0, as weights are.
const Int4Levels& int4_levels(bool uneven);
// Returns the level that the low four bits of `nibble` stand for.
inline int int4_level(const Int4Levels& levels, int nibble) { return levels[(nibble & 15) ^ 8]; }

// fake_quantize_groups rounds a group to multiples of 2^(e - kGroupLevelBits), where 2^e is the largest power
// of two that one of its magnitudes reaches. A smaller e counts as the minimum, and a larger one gives NaN.
inline constexpr int kGroupLevelBits = 6;
inline constexpr int kMinGroupExponent = -120;
inline constexpr int kMaxGroupExponent = 110;

// The affine quantization of a whole tensor to uint8. The byte q stands for (q - zero_point) * scale, and
// quantizing clamps q into [quant_min, quant_max].
//
// The text form is:
//   scale=0.5, zero_point=3, quant_min=0, quant_max=255
struct QuantParams {
  // Reads the text form, and throws an Error if it cannot.
  static QuantParams parse(std::string_view text);

  double scale = 1;
  uint8_t zero_point = 0;
  uint8_t quant_min = 0;
  uint8_t quant_max = 255;
};

std::string to_string(const QuantParams& params);

}  // namespace taper::detail
