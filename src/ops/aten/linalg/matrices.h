// Helpers for operators on batches of matrices. The last two dimensions are the matrix, and any others the
// batch.
#pragma once

#include "backends/cpu/kernels/lapack.h"
#include "ops/support/support.h"

namespace taper::detail {

inline Shape batch_shape(const Tensor& t) { return t.shape().slice(0, t.dim() - 2); }
inline SizeList batch_sizes(const Tensor& t) { return sizes_of(t).slice(0, t.dim() - 2); }

// Checks that `t` holds matrices of a dtype that LAPACK supports.
inline void check_lapack_matrices(const Tensor& t) {
  check_rank(t, 2, kMaxRank);
  check(!is_integral(t.dtype()) && !is_half(t.dtype()), "expected float32, float64 or a complex type, not {}",
        t.dtype());
}

inline void check_square(const Tensor& t) {
  check(t.dim() >= 2 && t.size(-1) == t.size(-2), "expected square matrices, but the shape is {}", t.shape());
  check_floating_or_complex(t);
}

// Checks the system A X = B, or X A = B if `left` is false, and returns the shape of X.
inline Shape solution_shape(const Tensor& a, const Tensor& b, bool left = true) {
  check_square(a);
  check_same_dtype(a, b);
  check(b.dim() >= 2 && b.size(left ? -2 : -1) == a.size(-1),
        "matrices of shape {} cannot solve for shape {}", a.shape(), b.shape());
  return broadcast_shapes(batch_shape(a), batch_shape(b)) + Shape{b.size(-2), b.size(-1)};
}

// Whether the right-hand side `b` is a vector, or one vector for each matrix of `a`.
inline bool is_vector_rhs(const Tensor& a, const Tensor& b) {
  return b.dim() == 1 || (b.dim() == a.dim() - 1 && sizes_of(b) == sizes_of(a).slice(0, b.dim()));
}

inline Tensor identity_for(const Tensor& t) { return eye(size_of(t, -1), t.dtype()); }
inline Tensor diagonals(const Tensor& t) { return t.diagonal(0, -2, -1); }
inline Size shorter_side(const Tensor& t) { return min_size(size_of(t, -2), size_of(t, -1)); }
// Whether the matrices have more columns than rows. A captured graph cannot branch on this if the sizes vary.
inline bool is_wide(const Tensor& t) { return size_of(t, -2).value() < size_of(t, -1).value(); }

// The rest of this file is for kernels. LAPACK takes column-major matrices.

inline Shape column_major_order(int64_t rank) { return order_with_last(rank, rank - 2); }
inline Spec column_major_spec(const Shape& shape, DType dtype) {
  return {shape, dtype, dense_strides(shape, column_major_order(shape.size()))};
}

// Always makes a copy, so that a LAPACK routine may overwrite it.
inline Tensor column_major_copy(const Context& c, const Tensor& t, DType dtype) {
  Tensor copy = allocate(column_major_spec(t.shape(), dtype));
  copy_into(c, copy, t);
  return copy;
}

// A batch of `count` matrices of m rows and n columns, with the sizes as LAPACK's 32-bit integers.
struct LapackBatch {
  explicit LapackBatch(const Tensor& t)
      : dtype(t.dtype()),
        count(product(batch_shape(t))),
        m(cpu::lapack_int(t.size(-2))),
        n(cpu::lapack_int(t.size(-1))),
        k(std::min(m, n)) {
    cpu::lapack_int(int64_t{m} * n);  // Checks that LAPACK can index a whole matrix.
  }
  // The start of part `item` of a dense tensor that has one equal part for each matrix, such as the pivots.
  template <class T = void>
  T* at(const Tensor& t, int64_t item) const {
    return reinterpret_cast<T*>(pointer(t) + nbytes(t) / count * item);
  }

  // Calls routine(work, size) twice, by LAPACK's convention: first with size -1, to which the routine answers
  // with the workspace size that it wants, and then with that workspace. It returns the routine's `info`
  // code.
  template <class Routine>
  int with_workspace(Routine routine) const {
    Complex probe;
    routine(static_cast<void*>(&probe), -1);
    const double asked =
        real_type(dtype) == DType::float64 ? probe.real() : std::bit_cast<std::array<float, 4>>(probe)[0];
    // The answer is a floating-point number, which float32 may have rounded down.
    const int size = cpu::lapack_int(static_cast<int64_t>(asked * 1.001) + 1);
    return routine(static_cast<void*>(pointer(allocate({{size}, dtype}))), size);
  }

  DType dtype;
  int64_t count;
  int m;
  int n;
  int k;  // min(m, n)
};

}  // namespace taper::detail
