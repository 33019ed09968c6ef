#include "core/promotion.h"

namespace taper::detail {
namespace {

enum class Category : uint8_t { boolean, integer, floating, complex };

Category category(DType t) {
  if (t == DType::bool_) return Category::boolean;
  if (is_integral(t)) return Category::integer;
  return is_floating_point(t) ? Category::floating : Category::complex;
}

// A wrapped float or complex number holds a double, but promotes as the default type.
DType type_for_promotion(const Tensor& t) {
  if (!is_wrapped(t) || is_integral(t.dtype())) return t.dtype();
  return is_complex(t.dtype()) ? DType::complex64 : DType::float32;
}

// The operands of lower priority only change the result if they are in a higher category.
std::optional<DType> combine(std::optional<DType> higher, std::optional<DType> lower) {
  if (!higher || !lower) return higher ? higher : lower;
  if (category(*lower) <= category(*higher)) return higher;
  return is_floating_point(*higher) ? complex_type(*higher) : *lower;
}

}  // namespace

// This relies on the order of the enumerators of DType.
DType promote_types(DType a, DType b) {
  if (a == b) return a;
  if (a > b) std::swap(a, b);
  if (is_complex(b)) return a == DType::float64 ? DType::complex128 : b;
  if (is_floating_point(b)) return is_half(a) && is_half(b) ? DType::float32 : b;
  check(b <= DType::int64, "{} and {} have no common type", a, b);
  return a == DType::uint8 && b == DType::int8 ? DType::int16 : b;
}

DType result_type(std::span<const Tensor* const> tensors) {
  std::optional<DType> with_dims;
  std::optional<DType> without_dims;
  std::optional<DType> numbers;
  const auto add = [](std::optional<DType>& group, DType dtype) {
    group = group ? promote_types(*group, dtype) : dtype;
  };
  for (const Tensor* t : tensors) {
    if (!t) continue;
    const DType dtype = type_for_promotion(*t);
    if (t->dim() > 0)
      add(with_dims, dtype);
    else if (is_wrapped(*t))
      add(numbers, dtype);
    else
      add(without_dims, dtype);
  }
  return combine(with_dims, combine(without_dims, numbers)).value_or(DType::float32);
}

bool can_cast(DType from, DType to) { return category(from) <= category(to); }

}  // namespace taper::detail
