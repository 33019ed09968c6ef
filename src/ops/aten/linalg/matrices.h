// What the operators on batches of matrices share.
#pragma once

#include "backends/cpu/kernels/lapack.h"
#include "ops/support/support.h"

namespace taper::detail {

inline Shape batch_of(const Tensor& t) { return t.shape().slice(0, t.dim() - 2); }
inline SizeList batch_sizes(const Tensor& t) { return sizes_of(t).slice(0, t.dim() - 2); }

inline void check_matrices(const Tensor& t) {
  check_rank(t, 2, kMaxRank);
  check(!is_integral(t.dtype()) && !is_half(t.dtype()), "expected float32, float64 or a complex type, not {}",
        t.dtype());
}

inline void check_square(const Tensor& t) {
  check(t.dim() >= 2 && t.size(-1) == t.size(-2), "expected square matrices, but the shape is {}", t.shape());
  check_inexact(t);
}

// Checks a system A X = B, or X A = B, and gives the shape of X.
inline Shape solution_shape(const Tensor& a, const Tensor& b, bool left = true) {
  check_square(a);
  same_dtype(a, b);
  check(b.dim() >= 2 && b.size(left ? -2 : -1) == a.size(-1),
        "matrices of shape {} cannot solve for shape {}", a.shape(), b.shape());
  return broadcast_shapes(batch_of(a), batch_of(b)) + Shape{b.size(-2), b.size(-1)};
}

// Whether a right-hand side holds one vector for each matrix.
inline bool is_vectors(const Tensor& a, const Tensor& b) {
  return b.dim() == 1 || (b.dim() == a.dim() - 1 && sizes_of(b) == sizes_of(a).slice(0, b.dim()));
}

inline Tensor identity_for(const Tensor& t) { return eye(size_of(t, -1), t.dtype()); }
inline Tensor diagonals(const Tensor& t) { return t.diagonal(0, -2, -1); }
inline Size shorter_side(const Tensor& t) { return min_size(size_of(t, -2), size_of(t, -1)); }
inline bool is_wide(const Tensor& t) { return size_of(t, -2).value() < size_of(t, -1).value(); }

// For kernels. LAPACK takes matrices column by column.

inline Shape column_major_order(int64_t rank) { return order_with_last(rank, rank - 2); }
inline Spec columns_spec(const Shape& shape, DType dtype) {
  return {shape, dtype, dense_strides(shape, column_major_order(shape.size()))};
}

// A copy that a routine may overwrite.
inline Tensor in_columns(const Context& c, const Tensor& t, DType dtype) {
  Tensor copy = allocate(columns_spec(t.shape(), dtype));
  copy_into(c, copy, t);
  return copy;
}

// The sizes of a batch, and where each of its items starts in any dense tensor that has one part for each.
struct Matrices {
  explicit Matrices(const Tensor& t)
      : dtype(t.dtype()),
        count(product(batch_of(t))),
        m(cpu::lapack_int(t.size(-2))),
        n(cpu::lapack_int(t.size(-1))),
        k(std::min(m, n)) {
    cpu::lapack_int(int64_t{m} * n);
  }
  template <class T = void>
  T* at(const Tensor& t, int64_t item) const {
    return reinterpret_cast<T*>(pointer(t) + nbytes(t) / count * item);
  }

  // Calls routine(work, size) once to ask for the size, and again to compute.
  template <class Routine>
  int with_workspace(Routine routine) const {
    Complex probe;
    routine(static_cast<void*>(&probe), -1);
    const double asked =
        real_type(dtype) == DType::float64 ? probe.real() : std::bit_cast<std::array<float, 4>>(probe)[0];
    const int size =
        cpu::lapack_int(static_cast<int64_t>(asked * 1.001) + 1);  // A float32 may have rounded it down.
    return routine(static_cast<void*>(pointer(allocate({{size}, dtype}))), size);
  }

  DType dtype;
  int64_t count;
  int m, n, k;
};

}  // namespace taper::detail
