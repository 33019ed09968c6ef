// Helpers for operators such as sort and cumsum, which work on one line of a tensor at a time. A line is the
// run of elements along `dim`, with every other index fixed.
#pragma once

#include "ops/support/support.h"

namespace taper::detail {

// The length of a line. A 0-d tensor has one line of one element.
inline int64_t line_length(const Tensor& t, int64_t dim) {
  const int64_t d = wrap_dim(dim, t.dim());
  return t.dim() == 0 ? 1 : t.size(d);
}

// Calls kernel(in, length, out) for each line of `t`, in parallel, with pointers to contiguous elements. `in`
// has the compute type of `t`. `out` has the type Out, or the compute type if Out is void. Complex tensors
// are supported only if Out is void. `cost` estimates the work for one element, and decides the number of
// threads.
template <class Out, class Kernel>
void for_each_line(const Context& c, const Tensor& t, int64_t dim, const Tensor& out, int64_t cost,
                   Kernel kernel) {
  const Shape order = order_with_last(t.dim(), wrap_dim(dim, t.dim()));
  const int64_t length = line_length(t, dim);
  const int64_t lines = t.numel() / length;
  const int64_t results_per_line = out.numel() / lines;
  const Tensor in = as_dense(t, compute_type(t.dtype()), order);
  const auto run = [&]<class T>(T) {
    using Result = std::conditional_t<std::is_void_v<Out>, T, Out>;
    fill_as_dense(c, out, dtype_of<Result>(), order, [&](const Tensor& result) {
      c.parallel_for(lines, length * cost, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          kernel(pointer<const T>(in) + i * length, length, pointer<Result>(result) + i * results_per_line);
      });
    });
  };
  if constexpr (std::is_void_v<Out>)
    with_compute_type(in.dtype(), run);
  else
    with_real_type(in.dtype(), run);
}

// Refuses the dtypes that the kernels cannot compare. uint64 is among them because it is computed as int64.
inline void check_comparable(const Tensor& t) {
  check(t.dtype() != DType::uint64 && !is_complex(t.dtype()), "{} tensors are not supported", t.dtype());
}

inline void check_not_empty(const Tensor& t, int64_t dim) {
  check_index(line_length(t, dim) > 0, "cannot reduce an empty dimension of shape {}", t.shape());
}

// Returns the pair (values, indices) of an operator such as max or sort, given the indices.
inline std::array<Tensor, 2> values_and_indices(const Tensor& t, int64_t dim, const Tensor& indices,
                                                bool keepdim = true) {
  const Tensor found = t.gather(dim, indices);
  if (keepdim) return {found, indices};
  return {found.squeeze(dim), indices.squeeze(dim)};
}

}  // namespace taper::detail
