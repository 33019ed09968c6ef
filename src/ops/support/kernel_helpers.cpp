#include "ops/support/kernel_helpers.h"

#include <algorithm>
#include <limits>

#include "core/promotion.h"

namespace taper::detail {

void copy_into(const Context& context, const Tensor& to, const Tensor& from) {
  cpu::copy(context, to.shape(), operand(to), operand(from, to.shape()));
}

Tensor as_dense(const Tensor& t, DType dtype, const Shape& order) {
  if (!t.defined() || (t.dtype() == dtype && is_dense(t, order))) return t;
  Tensor copy = allocate({t.shape(), dtype, dense_strides(t.shape(), order)});
  copy_into(Context(), copy, t);
  return copy;
}

Tensor as_dense(const Tensor& t, DType dtype) {
  if (!t.defined() || (t.dtype() == dtype && t.is_contiguous())) return t;
  return as_dense(t, dtype, row_major_order(t.dim()));
}

Tensor as_compute_type(const Tensor& t) { return as_dense(t, compute_type(t.dtype())); }

void fill_as_dense(const Context& context, const Tensor& out, DType dtype, const Shape& order,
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
  int64_t outer_stride = std::numeric_limits<int64_t>::max();
  for (const int64_t d : channels_last_order(t.dim())) {
    if (t.shape()[d] == 1) continue;
    if (t.strides()[d] > outer_stride) return false;
    outer_stride = t.strides()[d];
  }
  return true;
}

MemoryFormat memory_format_of(const Tensor& t) {
  if (!is_channels_last(t)) return MemoryFormat::contiguous_format;
  return t.dim() == 4 ? MemoryFormat::channels_last : MemoryFormat::channels_last_3d;
}

Spec image_spec(const Shape& shape, const Tensor& like) {
  return {shape, like.dtype(),
          is_channels_last(like) ? dense_strides(shape, channels_last_order(shape.size())) : Shape()};
}

Spec like_spec(const Tensor& t, DType dtype, std::optional<MemoryFormat> format) {
  const bool preserve = !format || *format == MemoryFormat::preserve_format;
  const Shape order = preserve ? order_of(t) : order_of(*format, t.dim());
  return {t.shape(), dtype, dense_strides(t.shape(), order)};
}

}  // namespace taper::detail
