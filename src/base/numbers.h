// Arithmetic helpers, the 16-bit float formats, and the classes of element types.
#pragma once

#include <taper/dtype.h>
#include <taper/shape.h>

#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>

#include "base/check.h"

namespace taper::detail {

using Complex = std::complex<double>;

inline constexpr int kDTypeCount = static_cast<int>(DType::complex128) + 1;

constexpr bool is_half(DType t) { return t == DType::float16 || t == DType::bfloat16; }
// Whether the dtype is an integer or bool.
constexpr bool is_integral(DType t) { return t < DType::float16; }

// The dtype in which kernels compute on `t`. Kernels exist only for float32, float64, int64 and complex128.
// Other dtypes are converted when they are loaded and stored.
constexpr DType compute_type(DType t) {
  if (is_complex(t)) return DType::complex128;
  if (is_integral(t)) return DType::int64;
  return t == DType::float64 ? DType::float64 : DType::float32;
}

// Calls `body` with a float, a double or an int64_t, whichever matches the compute type. Only the argument's
// type matters. Throws for a complex type.
template <class Body>
void with_real_type(DType compute, Body&& body) {
  check(!is_complex(compute), "complex tensors are not supported here");
  if (compute == DType::float32) return body(float{});
  if (compute == DType::float64) return body(double{});
  body(int64_t{});
}

// Like with_real_type(), but also accepts complex128.
template <class Body>
void with_compute_type(DType compute, Body&& body) {
  if (is_complex(compute)) return body(Complex{});
  with_real_type(compute, body);
}

// In these two, `b` is positive.
constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Python's // and %, which round towards minus infinity. `b` must not be 0, and must not be -1 if `a` is the
// lowest int64_t.
constexpr int64_t floor_div(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}
constexpr int64_t floor_mod(int64_t a, int64_t b) {
  return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

// The same two for floats.
template <std::floating_point T>
T floor_div(T a, T b) {
  if (b == 0) return a / b;
  // This goes through the exact remainder, as floor(a / b) is one too high where the quotient rounds up.
  const T rest = std::fmod(a, b);
  const T nearly_whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  if (nearly_whole == 0) return std::copysign(T{0}, a / b);
  // A large quotient can lie halfway between two integers. Python and PyTorch then take the lower one.
  const T below = std::floor(nearly_whole);
  return nearly_whole - below > T{0.5} ? below + 1 : below;
}
template <std::floating_point T>
T floor_mod(T a, T b) {
  const T rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// The next three throw if the result overflows.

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

// The number of elements of a shape.
inline int64_t product(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) count = checked_mul(count, size);
  return count;
}

// Conversions to both 16-bit formats round to nearest even, and keep infinities, NaN and subnormals.

// The upper half of a float32: a sign, 8 bits of exponent and 7 bits of fraction.
struct BFloat16 {
  uint16_t bits;

  static BFloat16 from(float value) {
    constexpr uint32_t kNan = 0x7FC0;
    const auto wide = std::bit_cast<uint32_t>(value);
    // Adding just under half of the last kept bit, and that bit itself, makes a tie round to even.
    const uint32_t rounded = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16;
    return {static_cast<uint16_t>(value != value ? kNan : rounded)};
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// IEEE 754's half precision: a sign, 5 bits of exponent and 10 bits of fraction. In the conversions,
// 0x38000000 is the difference between the exponent biases of float32 and float16, at the place of float32's
// exponent.
struct Float16 {
  uint16_t bits;

  static Float16 from(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7FFFFFFF;
    uint32_t result = 0;
    if (magnitude >= 0x47800000) {  // From 65536 on, the result is infinity or NaN.
      result = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    } else if (magnitude < 0x38800000) {
      // The result is subnormal. Floats just above 0.5 are as far apart as float16's subnormals, so adding
      // 0.5 does the rounding.
      result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000;
    } else {
      result = (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    }
    return {static_cast<uint16_t>(result | ((wide >> 16) & 0x8000))};
  }
  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7FFFU;
    uint32_t result = 0;
    if (magnitude < 0x400) {  // A subnormal is a multiple of 2^-24.
      result = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    } else {
      // Infinity and NaN get float32's highest exponent.
      result = (magnitude << 13) + (magnitude >= 0x7C00 ? 0x70000000 : 0x38000000);
    }
    return std::bit_cast<float>(result | (bits & 0x8000U) << 16);
  }
};

}  // namespace taper::detail
