#include "ops/support/checks.h"

#include <limits>
#include <string>

#include "ops/support/ref_helpers.h"

namespace taper::detail {

DType check_same_dtype(const Tensor& a, const Tensor& b) {
  check(a.dtype() == b.dtype(), "the tensors must have one dtype, but have {} and {}", a.dtype(), b.dtype());
  return a.dtype();
}

void check_floating(const Tensor& t) {
  check(is_floating_point(t.dtype()), "expected a floating-point tensor, not {}", t.dtype());
}

void check_floating_or_complex(const Tensor& t) {
  check(!is_integral(t.dtype()), "expected a floating-point or complex tensor, not {}", t.dtype());
}

void check_real(const Tensor& t) { check(!is_complex(t.dtype()), "{} tensors are not supported", t.dtype()); }

void check_rank(const Tensor& t, int64_t low, int64_t high, const char* name) {
  if (t.dim() >= low && t.dim() <= high) return;
  std::string wanted = format("{} to {}", low, high);
  if (high == kMaxRank) wanted = format("at least {}", low);
  if (high == low) wanted = format("{}", low);
  fail("{} must have {} dimensions, but has shape {}", name, wanted, t.shape());
}

double check_probability(double p) {
  check(p >= 0 && p <= 1, "a probability must be from 0 to 1, not {}", p);
  return p;
}

const Scalar& check_fits(const Scalar& number, DType dtype) {
  // The conversion throws if the number has an imaginary part.
  if (number.is_complex() && !is_complex(dtype) && dtype != DType::bool_) number.to<double>();
  if (!is_integral(dtype) || dtype == DType::bool_) return number;
  const auto low = lowest_value(dtype).to<int64_t>();
  const auto high = highest_value(dtype).to<int64_t>();
  // As in PyTorch, a negative integer may wrap around into an unsigned type.
  const bool may_wrap = low == 0 && number.is_integer();
  const auto value = number.example_().to<int64_t>();
  check(value >= (may_wrap ? -high : low) && value <= high, "{} does not fit in {}", number, dtype);
  return number;
}

Shape expand_int_list(const Shape& list, int64_t count, const char* name, int64_t lowest) {
  check(list.size() == count || list.size() == 1, "{} must have 1 or {} entries, but is {}", name, count,
        list);
  // This limit keeps the arithmetic on window sizes from overflowing.
  constexpr int64_t kHighest = std::numeric_limits<int32_t>::max();
  for (const int64_t entry : list)
    check(entry >= lowest && entry <= kHighest, "{} must be from {} to {}, but is {}", name, lowest, kHighest,
          list);
  return list.size() == count ? list : Shape::filled(count, list[0]);
}

DimSet::DimSet(const Shape& dims, int64_t rank) {
  for (const int64_t dim : dims) {
    const int64_t d = wrap_dim(dim, rank);
    check(!has(d), "dimension {} appears twice in {}", d, dims);
    bits_ |= uint64_t{1} << d;
  }
}

}  // namespace taper::detail
