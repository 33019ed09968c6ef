#include "core/promotion.h"

namespace taper::detail {
namespace {

int category(DType t) { return t == DType::bool_ ? 0 : is_integral(t) ? 1 : is_floating_point(t) ? 2 : 3; }

using Rank = std::optional<DType>;

Rank combine(Rank higher, Rank lower) {
  if (!higher || !lower) return higher ? higher : lower;
  if (category(*lower) <= category(*higher)) return higher;
  return is_floating_point(*higher) ? complex_type(*higher) : *lower;
}

}  // namespace

DType promote_types(DType a, DType b) {
  if (a == b) return a;
  if (a > b) std::swap(a, b);
  if (is_complex(b)) return a == DType::float64 ? DType::complex128 : b;
  if (is_floating_point(b)) return is_half(a) && is_half(b) ? DType::float32 : b;
  check(b <= DType::int64, "{} and {} have no common type", a, b);
  return a == DType::uint8 && b == DType::int8 ? DType::int16 : b;
}

DType result_type(std::span<const Tensor* const> tensors) {
  Rank sized;
  Rank unsized;
  Rank numbers;
  for (const Tensor* t : tensors) {
    if (!t) continue;
    Rank& rank = t->dim() > 0 ? sized : is_wrapped(*t) ? numbers : unsized;
    const DType dtype = !is_wrapped(*t) || is_integral(t->dtype()) ? t->dtype()
                        : is_complex(t->dtype())                   ? DType::complex64
                                                                   : DType::float32;
    rank = rank ? promote_types(*rank, dtype) : dtype;
  }
  return combine(sized, combine(unsized, numbers)).value_or(DType::float32);
}

bool can_cast(DType from, DType to) { return category(from) <= category(to); }

}  // namespace taper::detail
