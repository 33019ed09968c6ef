// PyTorch's rules for the type of a result.
#pragma once

#include <initializer_list>
#include <span>

#include "core/tensor.h"

namespace taper::detail {

DType promote_types(DType a, DType b);

// Within a category (bool, integer, float, complex), tensors with dimensions decide the type before tensors
// without, and those before wrapped numbers. Null entries are skipped.
DType result_type(std::span<const Tensor* const> tensors);
inline DType result_type(const Tensor& a, const Tensor& b) { return result_type(std::array{&a, &b}); }

// Whether a result of type `from` may be written to a tensor of type `to`.
bool can_cast(DType from, DType to);

// The type of a floating-point function of `t`, such as sin(). It is float32 for integers and bool.
constexpr DType float_type(DType t) { return is_integral(t) ? DType::float32 : t; }
// The type that `t` is computed in. It is float32 for the 16-bit floats.
constexpr DType wide_type(DType t) { return is_half(t) ? DType::float32 : t; }
constexpr DType widest_type(DType t) { return is_complex(t) ? DType::complex128 : DType::float64; }
constexpr DType real_type(DType t) {
  if (t == DType::complex64) return DType::float32;
  return t == DType::complex128 ? DType::float64 : t;
}
constexpr DType complex_type(DType t) {
  return real_type(t) == DType::float64 ? DType::complex128 : DType::complex64;
}

}  // namespace taper::detail
