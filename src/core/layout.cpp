// Strides, memory orders and broadcasting.
#include "core/tensor.h"

namespace taper::detail {

Shape row_major_order(int64_t rank) {
  Shape order;
  for (int64_t d = 0; d < rank; ++d) order.push_back(d);
  return order;
}

Shape channels_last_order(int64_t rank) {
  Shape order = row_major_order(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

// Sorts the dimensions by falling stride. Those of size 1 and broadcast ones say nothing about the order, so
// they keep their positions.
Shape order_of(const Shape& shape, const Shape& strides) {
  Shape order = row_major_order(shape.size());
  const auto has_order = [&](int64_t d) { return shape[d] != 1 && strides[d] != 0; };
  for (int64_t i = 0; i < order.size(); ++i) {
    for (int64_t j = i + 1; has_order(order[i]) && j < order.size(); ++j) {
      if (has_order(order[j]) && strides[order[j]] > strides[order[i]]) std::swap(order[i], order[j]);
    }
  }
  return order;
}

Shape order_of(MemoryFormat format, int64_t rank) {
  if (format != MemoryFormat::channels_last && format != MemoryFormat::channels_last_3d)
    return row_major_order(rank);
  const int64_t needed = format == MemoryFormat::channels_last ? 4 : 5;
  check(rank == needed, "this channels-last format needs {} dimensions, not {}", needed, rank);
  return channels_last_order(rank);
}

Shape dense_strides(const Shape& shape, const Shape& order) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int64_t i = shape.size() - 1; i >= 0; --i) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(shape[order[i]], 1);
  }
  return strides;
}

Shape dense_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int64_t d = shape.size() - 1; d >= 0; --d) {
    strides[d] = stride;
    stride *= std::max<int64_t>(shape[d], 1);
  }
  return strides;
}

bool is_dense(const Tensor& t, const Shape& order) {
  const Shape& shape = t.shape();
  int64_t expected = 1;
  for (int64_t i = shape.size() - 1; i >= 0; --i) {
    const int64_t d = order[i];
    if (shape[d] != 1 && t.strides()[d] != expected) return t.numel() == 0;
    expected *= shape[d];
  }
  return true;
}

int64_t extent(const Shape& shape, const Shape& strides) {
  check(shape.size() == strides.size(), "shape {} and strides {} differ in length", shape, strides);
  int64_t last = 0;
  bool empty = false;
  for (int64_t d = 0; d < shape.size(); ++d) {
    check(strides[d] >= 0, "negative strides are not supported, and these are {}", strides);
    empty = empty || shape[d] == 0;
    if (shape[d] > 0) last = checked_add(last, checked_mul(shape[d] - 1, strides[d]));
  }
  return empty ? 0 : checked_add(last, 1);
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (int64_t i = 0; i < shorter.size(); ++i) {
    const int64_t d = result.size() - shorter.size() + i;
    check(result[d] == shorter[i] || result[d] == 1 || shorter[i] == 1, "shapes {} and {} do not broadcast",
          a, b);
    if (result[d] == 1) result[d] = shorter[i];
  }
  return result;
}

Shape broadcast_strides(const Tensor& t, const Shape& shape) {
  const int64_t added = shape.size() - t.dim();
  check(added >= 0, "shape {} does not broadcast to {}", t.shape(), shape);
  Shape strides = Shape::filled(added, 0);
  for (int64_t d = 0; d < t.dim(); ++d) {
    const int64_t size = t.shape()[d];
    check(size == shape[added + d] || size == 1, "shape {} does not broadcast to {}", t.shape(), shape);
    strides.push_back(size == shape[added + d] ? t.strides()[d] : 0);
  }
  return strides;
}

}  // namespace taper::detail
