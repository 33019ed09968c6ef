// How quantized integers stand for floats.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace taper::detail {

// In a 4-bit weight, this many neighbours in a row share one scale. Saved programs rely on the number.
inline constexpr int64_t kInt4Group = 32;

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
