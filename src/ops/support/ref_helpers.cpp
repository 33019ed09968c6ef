#include "ops/support/ref_helpers.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "ops/support/support.h"

namespace taper::detail {
namespace {

// The lowest and highest values of an integer dtype. The highest of uint64 is cut to what int64 holds.
std::pair<int64_t, int64_t> integer_range(DType dtype) {
  if (dtype == DType::bool_) return {0, 1};
  const bool is_signed = dtype >= DType::int8 && dtype <= DType::int64;
  const int64_t value_bits = std::min<int64_t>(63, 8 * itemsize(dtype) - (is_signed ? 1 : 0));
  const int64_t high = std::numeric_limits<int64_t>::max() >> (63 - value_bits);
  return {is_signed ? -high - 1 : 0, high};
}

}  // namespace

Size reduced_numel(const Tensor& t, const Shape& dims) {
  const DimSet set = DimSet::or_all(dims, t.dim());
  SizeList sizes;
  for (int64_t d = 0; d < t.dim(); ++d) {
    if (set.has(d)) sizes.push_back(size_of(t, d));
  }
  return product(sizes);
}

Tensor broadcast_along(const Tensor& vector, int64_t dim, int64_t rank) {
  if (!vector.defined()) return vector;
  Tensor result = vector;
  for (int64_t d = dim + 1; d < rank; ++d) result = result.unsqueeze(-1);
  return result;
}

Tensor zeros_shaped_like(const Tensor& like) { return zeros(sizes_of(like), like.dtype()); }

Tensor scale_and_shift(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (weight.defined()) return bias.defined() ? addcmul(bias, x, weight) : x * weight;
  return bias.defined() ? x + bias : x;
}

Scalar scalar_op(Arithmetic function, const Scalar& a, const Scalar& b, const Scalar& c) {
  return arithmetic(static_cast<int64_t>(function), a, b, c);
}

double epsilon_of(DType dtype) {
  switch (real_type(dtype)) {
    case DType::bfloat16:
      return 0x1p-7;
    case DType::float16:
      return 0x1p-10;
    case DType::float32:
      return 0x1p-23;
    default:
      return 0x1p-52;
  }
}

Scalar lowest_value(DType dtype) {
  return is_integral(dtype) ? Scalar(integer_range(dtype).first) : Scalar(-kInfinity);
}

Scalar highest_value(DType dtype) {
  return is_integral(dtype) ? Scalar(integer_range(dtype).second) : Scalar(kInfinity);
}

}  // namespace taper::detail
