#include "backends/cpu/kernels/indexed.h"

#include <algorithm>

namespace taper::detail::cpu {
namespace {

// From this length on, a contiguous run that shares one index is worth handling as a whole.
constexpr int64_t kLongRun = 16;

template <int kSize>
using RawElement = std::array<std::byte, kSize>;

// Calls `body` with a value of a type that has the size of `dtype`. Moving elements needs no more than that.
template <class Body>
void with_raw_element(DType dtype, Body body) {
  switch (itemsize(dtype)) {
    case 1:
      return body(RawElement<1>{});
    case 2:
      return body(RawElement<2>{});
    case 4:
      return body(RawElement<4>{});
    case 8:
      return body(RawElement<8>{});
    default:
      return body(RawElement<16>{});
  }
}

// Calls on_element(dense element, base element) for each element, or on_run(dense run, base run, length) for
// a long contiguous run. The loop's operands are the dense array, the base and the index.
template <class T, class OnElement, class OnRun>
void for_indexed(const Loop& loop, const Operand& dense, const Indexed& indexed, int64_t begin, int64_t end,
                 OnElement on_element, OnRun on_run) {
  loop.for_runs(begin, end, [&](const Loop::Offsets& offsets, int64_t length) {
    const Loop::Offsets stride = loop.strides[0];  // No store can alias these local copies.
    const IndexedDimension along = indexed.along;
    T* x = reinterpret_cast<T*>(dense.data) + offsets[0];
    T* base = reinterpret_cast<T*>(indexed.base.data) + offsets[1];
    const int64_t* index = reinterpret_cast<const int64_t*>(indexed.index.data) + offsets[2];
    if (stride[0] == 1 && stride[1] == 1 && stride[2] == 0 && length >= kLongRun)
      return on_run(x, base + along.offset(*index), length);
    for (; length > 0; --length, x += stride[0], base += stride[1], index += stride[2])
      on_element(*x, base[along.offset(*index)]);
  });
}

void scatter_in_order(const Indexed& to, const Operand& from, PointwiseOp combine) {
  // A loop's first operand sets its order. So row-major strides stand there while the loop is built, and the
  // source's own strides, which ride along as a fourth operand, then take their place.
  Shape order = to.shape;
  int64_t elements = 1;
  for (int64_t d = order.size() - 1; d >= 0; --d) {
    order[d] = elements;
    elements *= to.shape[d];
  }
  const Operand operands[] = {{nullptr, from.dtype, order}, to.base, to.index, from};
  Loop loop(to.shape, operands);
  for (Loop::Offsets& stride : loop.strides) stride[0] = stride[3];
  // The work stays on one thread. It is cut into ranges only so that it can be cancelled.
  Context::serial().parallel_for(loop.count, 8, [&](int64_t begin, int64_t end) {
    if (combine == PointwiseOp::identity) {
      return with_raw_element(from.dtype, [&]<class T>(T) {
        for_indexed<T>(
            loop, from, to, begin, end, [](const T& x, T& base) { base = x; },
            [](const T* x, T* base, int64_t count) { std::copy_n(x, count, base); });
      });
    }
    const PointwiseFunction function = pointwise_function(combine, from.dtype);
    with_compute_type(from.dtype, [&]<class T>(T) {
      const auto on_run = [&](const T* x, T* base, int64_t count) { function({base, {base, x}, count}); };
      const auto run = [&](auto on_element) {
        for_indexed<T>(loop, from, to, begin, end, on_element, on_run);
      };
      if (combine == PointwiseOp::add)
        run([](const T& x, T& base) { base += x; });
      else
        run([&](const T& x, T& base) { on_run(&x, &base, 1); });
    });
  });
}

}  // namespace

void IndexedDimension::fail_out_of_range(int64_t index) const {
  raise(Error::Kind::index, "index {} is out of range for dimension {} of size {}", {index, dim, size});
}

void gather(const Context& context, const Operand& to, const Indexed& from) {
  const Operand operands[] = {to, from.base, from.index};
  const Loop loop(from.shape, operands);
  context.parallel_for(loop.count, 1, [&](int64_t begin, int64_t end) {
    with_raw_element(to.dtype, [&]<class T>(T) {
      for_indexed<T>(
          loop, to, from, begin, end, [](T& x, const T& base) { x = base; },
          [](T* x, const T* base, int64_t count) { std::copy_n(base, count, x); });
    });
  });
}

void scatter(const Context& context, const Indexed& to, const Operand& from, PointwiseOp combine) {
  // The threads share out a dimension that is not indexed. So no two of them write one element, however many
  // indices collide.
  int64_t d = 0;
  while (d < to.shape.size() && (to.base.strides[d] == 0 || to.shape[d] < context.threads())) ++d;
  if (d == to.shape.size()) return scatter_in_order(to, from, combine);
  const int64_t parts =
      std::clamp<int64_t>(to.shape[d] * to.base.strides[d] / kLongRun, 1, context.threads());
  context.parallel_for(parts, product(to.shape) / parts, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * to.shape[d] / parts;
    Indexed part = to;
    Operand source = from;
    part.shape[d] = end * to.shape[d] / parts - first;
    for (Operand* x : {&part.base, &part.index, &source}) x->data = x->at(first * x->strides[d]);
    scatter_in_order(part, source, combine);
  });
}

}  // namespace taper::detail::cpu
