// Inner loops that convert between float32 and the low-precision types.
#pragma once

#include <array>
#include <cstdint>

#include "core/fused/quant_params.h"

namespace taper::detail::cpu {

// byte = clamp(round(x * inverse_scale) + zero, low, high). A NaN becomes `low`.
struct Quantizer {
  float inverse_scale = 1;
  int32_t zero = 0;
  int32_t low = 0;
  int32_t high = 0;
};

// How one group of a weight is rounded to 4 bits. The values are rounded in order. Value i aims at
//
//   target[i] = values[i] - the sum over j < i of feedback[i * kInt4Group + j] * errors[j],
//
// and errors[i] is that target less what the value becomes.
struct Int4Search {
  const Int4Levels* levels;
  const float* feedback = nullptr;    // Null stands for zeros.
  const float* importance = nullptr;  // What each squared error costs. Null stands for ones.
};

struct Int4Choice {
  float scale;  // It is a bfloat16 number. It is not finite if a value is not.
  std::array<uint8_t, kInt4Group> nibbles;
  std::array<float, kInt4Group> errors;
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
  // Rounds kInt4Group values with each of many scales, and returns the result whose errors cost least.
  Int4Choice (*choose_int4_group)(const float* values, const Int4Search&);
};

}  // namespace taper::detail::cpu
