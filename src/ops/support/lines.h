// For operators that work on each line of a tensor along one dimension.
#pragma once

#include "ops/support/support.h"

namespace taper::detail {

inline int64_t length_along(const Tensor& t, int64_t dim) {
  return t.dim() == 0 ? (wrap_dim(dim, 0), 1) : t.size(dim);
}

// Calls row(in, length, out) for each line. `in` has the compute type, and so has `out` if Out is void.
// Only then may that be complex.
template <class Out, class Row>
void for_lines(const Context& c, const Tensor& t, int64_t dim, const Tensor& out, int64_t cost, Row row) {
  const Shape order = order_with_last(t.dim(), wrap_dim(dim, t.dim()));
  const int64_t length = length_along(t, dim);
  const int64_t lines = t.numel() / length;
  const int64_t results = out.numel() / lines;
  const Tensor in = dense(t, compute_type(t.dtype()), order);
  const auto run = [&]<class T>(T) {
    using Result = std::conditional_t<std::is_void_v<Out>, T, Out>;
    write_as(c, out, dtype_of<Result>(), order, [&](const Tensor& result) {
      c.parallel_for(lines, length * cost, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          row(pointer<const T>(in) + i * length, length, pointer<Result>(result) + i * results);
      });
    });
  };
  if constexpr (std::is_void_v<Out>)
    with_compute_type(in.dtype(), run);
  else
    with_real_type(in.dtype(), run);
}

inline void check_ordered(const Tensor& t) {
  check(t.dtype() != DType::uint64 && !is_complex(t.dtype()), "{} tensors are not supported", t.dtype());
}

inline void check_not_empty(const Tensor& t, int64_t dim) {
  check_index(length_along(t, dim) > 0, "cannot reduce an empty dimension of shape {}", t.shape());
}

// The values at `places`, and those.
inline std::array<Tensor, 2> with_values(const Tensor& t, int64_t dim, const Tensor& places,
                                         bool keepdim = true) {
  const Tensor found = t.gather(dim, places);
  return keepdim ? std::array{found, places} : std::array{found.squeeze(dim), places.squeeze(dim)};
}

}  // namespace taper::detail
