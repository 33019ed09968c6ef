// The element types of tensors.
#pragma once

#include <complex>
#include <cstdint>
#include <string>
#include <type_traits>

namespace taper {

// An element type, with PyTorch's name. `bool_` has an underscore because `bool` is a keyword.
enum class DType : uint8_t {
  bool_,
  uint8,
  int8,
  int16,
  int32,
  int64,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
};

// Returns whether the type is float16, bfloat16, float32 or float64.
constexpr bool is_floating_point(DType t) { return t >= DType::float16 && t <= DType::float64; }

// Returns whether the type is complex64 or complex128.
constexpr bool is_complex(DType t) { return t == DType::complex64 || t == DType::complex128; }

// Returns the size of one element, in bytes.
constexpr int64_t itemsize(DType t) {
  constexpr int8_t kBytes[] = {1, 1, 1, 2, 4, 8, 2, 4, 8, 2, 2, 4, 8, 8, 16};
  return kBytes[static_cast<int>(t)];
}

// Returns PyTorch's name for the type, such as "float32".
std::string to_string(DType dtype);

namespace detail {

// Returns the dtype whose elements have the C++ type T.
template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::bool_;
  } else if constexpr (std::is_integral_v<T> && std::is_signed_v<T>) {
    return sizeof(T) == 1   ? DType::int8
           : sizeof(T) == 2 ? DType::int16
           : sizeof(T) == 4 ? DType::int32
                            : DType::int64;
  } else if constexpr (std::is_integral_v<T>) {
    return sizeof(T) == 1   ? DType::uint8
           : sizeof(T) == 2 ? DType::uint16
           : sizeof(T) == 4 ? DType::uint32
                            : DType::uint64;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::complex64;
  } else {
    static_assert(std::is_same_v<T, std::complex<double>>, "no dtype matches this C++ type");
    return DType::complex128;
  }
}

}  // namespace detail
}  // namespace taper
