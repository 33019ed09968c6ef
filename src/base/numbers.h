// Integer helpers, the 16-bit float formats, and the classes of element types.
#pragma once

#include <taper/dtype.h>
#include <taper/shape.h>

#include <bit>
#include <cstdint>

#include "base/check.h"

namespace taper::detail {

using Complex = std::complex<double>;

inline constexpr int kDTypeCount = static_cast<int>(DType::complex128) + 1;

constexpr bool is_half(DType t) { return t == DType::float16 || t == DType::bfloat16; }
// Integers and bool.
constexpr bool is_integral(DType t) { return t < DType::float16; }

// Kernels exist for these four types alone; all others are converted on the way in and out.
constexpr DType compute_type(DType t) {
  if (is_complex(t)) return DType::complex128;
  return is_integral(t) ? DType::int64 : t == DType::float64 ? t : DType::float32;
}

// Calls `body` with a value of the C++ type of a real compute type.
template <class Body>
void with_real_type(DType compute, Body&& body) {
  check(!is_complex(compute), "complex tensors are not supported here");
  if (compute == DType::float32) return body(float{});
  if (compute == DType::float64) return body(double{});
  body(int64_t{});
}

template <class Body>
void with_compute_type(DType compute, Body&& body) {
  is_complex(compute) ? body(Complex{}) : with_real_type(compute, body);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Python's // and %. `b` is not 0, and not -1 where `a` is the lowest integer.
constexpr int64_t floor_div(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}
constexpr int64_t floor_mod(int64_t a, int64_t b) {
  return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

inline int64_t checked_mul(int64_t a, int64_t b) {
  int64_t result = 0;
  check(!__builtin_mul_overflow(a, b, &result), "{} times {} overflows a 64-bit integer", a, b);
  return result;
}

inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t result = 0;
  check(!__builtin_add_overflow(a, b, &result), "{} plus {} overflows a 64-bit integer", a, b);
  return result;
}

inline int64_t product(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) count = checked_mul(count, size);
  return count;
}

// Both 16-bit formats round to nearest even, and keep infinities, NaN and subnormals.
struct BFloat16 {
  uint16_t bits;

  static BFloat16 from(float value) {
    const auto u = std::bit_cast<uint32_t>(value);
    return {static_cast<uint16_t>(value != value ? 0x7FC0 : (u + 0x7FFF + ((u >> 16) & 1)) >> 16)};
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  static Float16 from(float value) {
    const auto u = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = u & 0x7FFFFFFF;
    uint32_t result = 0;
    if (magnitude >= 0x47800000) {  // 65536 and beyond.
      result = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    } else if (magnitude < 0x38800000) {  // Subnormal: the spacing of floats near 0.5 does the rounding.
      result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000;
    } else {
      result = (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    }
    return {static_cast<uint16_t>(result | ((u >> 16) & 0x8000))};
  }
  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7FFFU;
    const uint32_t result = magnitude < 0x400
                                ? std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F)
                                : (magnitude << 13) + (magnitude >= 0x7C00 ? 0x70000000 : 0x38000000);
    return std::bit_cast<float>(result | (bits & 0x8000U) << 16);
  }
};

}  // namespace taper::detail
