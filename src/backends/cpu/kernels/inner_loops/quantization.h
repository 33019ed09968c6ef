// Inner loops that convert between float32 and the low-precision types.
#pragma once

#include <array>
#include <cstdint>

namespace taper::detail::cpu {

// byte = clamp(round(x * inverse_scale) + zero, low, high). A NaN becomes `low`.
struct Quantizer {
  float inverse_scale = 1;
  int32_t zero = 0;
  int32_t low = 0;
  int32_t high = 0;
};

struct QuantizationLoops {
  // Quantizes `rows` rows of `count` values each.
  void (*quantize)(uint8_t* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows, int64_t count,
                   const Quantizer&);
  // out = (in - zero) * scale
  void (*dequantize)(float* out, const uint8_t* in, int64_t count, float scale, int32_t zero);
  // Returns the minimum and the maximum of 0 and the values. Both are NaN if a value is not finite.
  std::array<float, 2> (*range)(const float* in, int64_t count);
  // Converts the whole vectors among `count` values, and returns how many values it converted.
  int64_t (*to_bfloat16)(uint16_t* out, const float* in, int64_t count);
};

}  // namespace taper::detail::cpu
