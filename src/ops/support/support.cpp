#include "ops/support/support.h"

#include <taper/ops.h>

namespace taper::detail {
namespace {

std::pair<int64_t, int64_t> integer_range(DType dtype) {
  if (dtype == DType::bool_) return {0, 1};
  const bool is_signed = dtype >= DType::int8 && dtype <= DType::int64;
  const int64_t high = std::numeric_limits<int64_t>::max() >>
                       std::max<int64_t>(0, 64 - 8 * itemsize(dtype) - (is_signed ? 0 : 1));
  return {is_signed ? -high - 1 : 0, high};
}

}  // namespace

void copy_into(const Context& context, const Tensor& to, const Tensor& from) {
  cpu::copy(context, to.shape(), operand(to), operand(from, to.shape()));
}

Tensor dense(const Tensor& t, DType dtype, const Shape& order) {
  if (!t.defined() || (t.dtype() == dtype && is_dense(t, order))) return t;
  Tensor copy = allocate({t.shape(), dtype, dense_strides(t.shape(), order)});
  copy_into(Context(), copy, t);
  return copy;
}

Tensor dense(const Tensor& t, DType dtype) {
  return !t.defined() || (t.dtype() == dtype && t.is_contiguous())
             ? t
             : dense(t, dtype, row_major_order(t.dim()));
}

Tensor computable(const Tensor& t) { return dense(t, compute_type(t.dtype())); }

void write_as(const Context& context, const Tensor& out, DType dtype, const Shape& order,
              FunctionRef<void(const Tensor&)> fill) {
  if (out.dtype() == dtype && is_dense(out, order)) return fill(out);
  const Tensor temporary = allocate({out.shape(), dtype, dense_strides(out.shape(), order)});
  fill(temporary);
  copy_into(context, out, temporary);
}

Shape order_with_last(int64_t rank, int64_t dim) {
  Shape order = row_major_order(rank);
  if (rank > 0) std::rotate(order.begin() + dim, order.begin() + dim + 1, order.end());
  return order;
}

bool is_channels_last(const Tensor& t) {
  if (t.dim() < 4 || t.dim() > 5 || t.is_contiguous() || t.strides()[1] != 1) return false;
  const Shape order = channels_last_order(t.dim());
  int64_t outer = std::numeric_limits<int64_t>::max();
  return std::ranges::all_of(order, [&](int64_t d) {
    return t.shape()[d] == 1 || t.strides()[d] <= std::exchange(outer, t.strides()[d]);
  });
}

MemoryFormat format_of(const Tensor& t) {
  if (!is_channels_last(t)) return kContiguous;
  return t.dim() == 4 ? MemoryFormat::channels_last : MemoryFormat::channels_last_3d;
}

Spec image_spec(const Shape& shape, const Tensor& like) {
  return {shape, like.dtype(),
          is_channels_last(like) ? dense_strides(shape, channels_last_order(shape.size())) : Shape()};
}

Spec like_spec(const Tensor& t, DType dtype, std::optional<MemoryFormat> format) {
  const bool keep = format.value_or(MemoryFormat::preserve_format) == MemoryFormat::preserve_format;
  return {t.shape(), dtype,
          dense_strides(t.shape(), keep || !format ? order_of(t) : order_of(*format, t.dim()))};
}

DType same_dtype(const Tensor& a, const Tensor& b) {
  check(a.dtype() == b.dtype(), "the tensors must have one dtype, but have {} and {}", a.dtype(), b.dtype());
  return a.dtype();
}

void check_floating(const Tensor& t) {
  check(is_floating_point(t.dtype()), "expected a floating-point tensor, not {}", t.dtype());
}

void check_inexact(const Tensor& t) {
  check(!is_integral(t.dtype()), "expected a floating-point or complex tensor, not {}", t.dtype());
}

double check_probability(double p) {
  check(p >= 0 && p <= 1, "a probability must be from 0 to 1, not {}", p);
  return p;
}

void check_real(const Tensor& t) { check(!is_complex(t.dtype()), "{} tensors are not supported", t.dtype()); }

double epsilon_of(DType dtype) {
  const DType t = real_type(dtype);
  return t == DType::bfloat16  ? 0x1p-7
         : t == DType::float16 ? 0x1p-10
         : t == DType::float32 ? 0x1p-23
                               : 0x1p-52;
}

void check_rank(const Tensor& t, int64_t low, int64_t high, const char* name) {
  if (t.dim() >= low && t.dim() <= high) return;
  const std::string wanted = low == high        ? format("{}", low)
                             : high == kMaxRank ? format("at least {}", low)
                                                : format("{} to {}", low, high);
  fail("{} must have {} dimensions, but has shape {}", name, wanted, t.shape());
}

const Scalar& check_fits(const Scalar& number, DType dtype) {
  if (number.is_complex() && !is_complex(dtype) && dtype != DType::bool_) number.to<double>();
  if (!is_integral(dtype) || dtype == DType::bool_) return number;
  const auto [low, high] = integer_range(dtype);
  const auto value = number.example_().to<int64_t>();
  // As in PyTorch, a negative integer may wrap around into an unsigned type.
  check(value >= (low == 0 && number.is_integer() ? -high : low) && value <= high, "{} does not fit in {}",
        number, dtype);
  return number;
}

Shape per_dimension(const Shape& list, int64_t count, const char* name, int64_t lowest) {
  check(list.size() == count || list.size() == 1, "{} must have 1 or {} entries, but is {}", name, count,
        list);
  constexpr int64_t kHighest =
      std::numeric_limits<int32_t>::max();  // Keeps window arithmetic from overflowing.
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

Tensor along(const Tensor& vector, int64_t dim, int64_t rank) {
  if (!vector.defined()) return vector;
  Tensor result = vector;
  for (int64_t d = dim + 1; d < rank; ++d) result = result.unsqueeze(-1);
  return result;
}

Size count_of(const Tensor& t, const Shape& dims) {
  const DimSet set = DimSet::or_all(dims, t.dim());
  SizeList sizes;
  for (int64_t d = 0; d < t.dim(); ++d) {
    if (set.has(d)) sizes.push_back(size_of(t, d));
  }
  return product(sizes);
}

Tensor zeros_for(const Tensor& like) { return zeros(sizes_of(like), like.dtype()); }

Tensor scale_and_shift(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (weight.defined()) return bias.defined() ? addcmul(bias, x, weight) : x * weight;
  return bias.defined() ? x + bias : x;
}

Scalar lowest_value(DType dtype) {
  return is_integral(dtype) ? Scalar(integer_range(dtype).first) : Scalar(-kInfinity);
}
Scalar highest_value(DType dtype) {
  return is_integral(dtype) ? Scalar(integer_range(dtype).second) : Scalar(kInfinity);
}

Scalar calculate(Arithmetic function, const Scalar& a, const Scalar& b, const Scalar& c) {
  return arithmetic(static_cast<int64_t>(function), a, b, c);
}

}  // namespace taper::detail
