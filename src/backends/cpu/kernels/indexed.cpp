#include "backends/cpu/kernels/indexed.h"

namespace taper::detail::cpu {
namespace {

// From this length on, a run that shares one index is worth a call.
constexpr int64_t kLongRun = 16;

template <int kSize>
using Bytes = std::array<std::byte, kSize>;

template <class Body>
void with_size(DType dtype, Body body) {
  const int64_t size = itemsize(dtype);
  size == 1   ? body(Bytes<1>{})
  : size == 2 ? body(Bytes<2>{})
  : size == 4 ? body(Bytes<4>{})
  : size == 8 ? body(Bytes<8>{})
              : body(Bytes<16>{});
}

// Calls one(dense element, base element), or many(dense run, base run, length) for contiguous runs. The loop
// is over the dense array, the base and the index.
template <class T, class One, class Many>
void for_indexed(const Loop& loop, const Operand& dense, const Indexed& indexed, int64_t begin, int64_t end,
                 One one, Many many) {
  loop.for_runs(begin, end, [&](const Loop::Offsets& at, int64_t length) {
    const Loop::Offsets stride = loop.strides[0];  // Copies, which no store can change.
    const IndexedDimension along = indexed.along;
    T* x = reinterpret_cast<T*>(dense.data) + at[0];
    T* base = reinterpret_cast<T*>(indexed.base.data) + at[1];
    const int64_t* index = reinterpret_cast<const int64_t*>(indexed.index.data) + at[2];
    if (stride[0] == 1 && stride[1] == 1 && stride[2] == 0 && length >= kLongRun)
      return many(x, base + along.offset(*index), length);
    for (; length > 0; --length, x += stride[0], base += stride[1], index += stride[2])
      one(*x, base[along.offset(*index)]);
  });
}

void scatter_in_order(const Indexed& to, const Operand& from, PointwiseOp combine) {
  // The first operand sets the order, so row-major strides stand in for the source's at first.
  Shape order = to.shape;
  for (int64_t d = order.size() - 1, stride = 1; d >= 0; stride *= to.shape[d--]) order[d] = stride;
  const Operand operands[] = {{nullptr, from.dtype, order}, to.base, to.index, from};
  Loop loop(to.shape, operands);
  for (Loop::Offsets& stride : loop.strides) stride[0] = stride[3];
  // On one thread, in ranges between which it can be cancelled.
  Context::serial().parallel_for(loop.count, 8, [&](int64_t begin, int64_t end) {
    if (combine == PointwiseOp::identity) {
      return with_size(from.dtype, [&]<class T>(T) {
        for_indexed<T>(
            loop, from, to, begin, end, [](const T& x, T& base) { base = x; },
            [](const T* x, T* base, int64_t count) { std::copy_n(x, count, base); });
      });
    }
    const PointwiseFunction function = pointwise_function(combine, from.dtype);
    with_compute_type(from.dtype, [&]<class T>(T) {
      const auto many = [&](const T* x, T* base, int64_t count) { function({base, {base, x}, count}); };
      const auto run = [&](auto one) { for_indexed<T>(loop, from, to, begin, end, one, many); };
      combine == PointwiseOp::add ? run([](const T& x, T& base) { base += x; })
                                  : run([&](const T& x, T& base) { many(&x, &base, 1); });
    });
  });
}

}  // namespace

void IndexedDimension::refuse(int64_t index) const {
  raise(Error::Kind::index, "index {} is out of range for dimension {} of size {}", {index, dim, size});
}

void gather(const Context& context, const Operand& to, const Indexed& from) {
  const Operand operands[] = {to, from.base, from.index};
  const Loop loop(from.shape, operands);
  context.parallel_for(loop.count, 1, [&](int64_t begin, int64_t end) {
    with_size(to.dtype, [&]<class T>(T) {
      for_indexed<T>(
          loop, to, from, begin, end, [](T& x, const T& base) { x = base; },
          [](T* x, const T* base, int64_t count) { std::copy_n(base, count, x); });
    });
  });
}

void scatter(const Context& context, const Indexed& to, const Operand& from, PointwiseOp combine) {
  // Threads share out a dimension that is not indexed. So they never meet, however many indices collide.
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
