// Triangular systems and the Cholesky factorization. Large matrices go to LAPACK. The loops here, in double
// precision, serve small matrices and hosts that have no LAPACK.
#include "ops/aten/linalg/matrices.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Below order 32, a LAPACK call costs more than its work, and threads do better to share out the batch.
bool should_use_lapack(int64_t order) { return order >= 32 && cpu::has_lapack(); }

double conj_of(double x) { return x; }
Complex conj_of(Complex z) { return std::conj(z); }

// Overwrites the lower triangle of a column-major matrix with its Cholesky factor. Like LAPACK's potrf, it
// returns 0, or the order of the first leading minor that is not positive definite.
template <class T>
int32_t cholesky_in_place(T* m, int64_t n) {
  for (int64_t j = 0; j < n; ++j) {
    T* column = m + j * n;
    for (const T* before = m; before != column; before += n) {
      const T factor = conj_of(before[j]);
      for (int64_t i = j; i < n; ++i) column[i] -= before[i] * factor;
    }
    if (!(std::real(column[j]) > 0)) return static_cast<int32_t>(j + 1);
    const double root = std::sqrt(std::real(column[j]));
    column[j] = root;
    for (int64_t i = j + 1; i < n; ++i) column[i] /= root;
  }
  return 0;
}

// Forward or back substitution. `solutions` starts as the right-hand sides, and threads share out its
// columns.
template <class T>
void solve_by_substitution(const Context& c, const Tensor& triangles, const Tensor& solutions, bool upper,
                           bool unit) {
  const int64_t n = solutions.size(-2);
  const int64_t width = solutions.size(-1);
  c.parallel_for(solutions.numel() / n, n * n / 2, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      T* x = pointer<T>(solutions) + item * n;
      const T* matrix = pointer<T>(triangles) + item / width * n * n;
      for (int64_t step = 0; step < n; ++step) {
        const int64_t j = upper ? n - 1 - step : step;
        if (!unit) x[j] /= matrix[j * n + j];
        const T known = x[j];
        for (int64_t i = upper ? 0 : j + 1; i < (upper ? j : n); ++i) x[i] -= matrix[j * n + i] * known;
      }
    }
  });
}

// cpu::lapack() appends the address of `info`, which a BLAS routine does not take. trsm receives it as the
// hidden length of its first string argument, which it never reads.
void solve_by_blas(const Tensor& triangles, const Tensor& x, bool upper, bool unit) {
  const LapackBatch batch(x);
  const Tensor one = ones({}, x.dtype());
  for (int64_t i = 0; i < batch.count; ++i)
    cpu::lapack(batch.dtype, "trsm", 'L', upper ? 'U' : 'L', 'N', unit ? 'U' : 'N', batch.m, batch.n,
                pointer(one), batch.at(triangles, i), batch.m, batch.at(x, i), batch.m);
}

}  // namespace

TAPER_OP(linalg_solve_triangular,
         "aten::linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True, bool "
         "unitriangular=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .accepts = [](const Args& a) { return a.left; },
  .meta = [](const Args& a) { return column_major_spec(solution_shape(a.self, a.B), a.B.dtype()); },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const int64_t n = out.size(-2);
        const DType dtype = should_use_lapack(n) ? wide_type(out.dtype()) : widest_type(out.dtype());
        const Tensor triangles =
            as_dense(a.self.expand(batch_shape(out) + Shape{n, n}), dtype, column_major_order(out.dim()));
        fill_as_dense(c, out, dtype, column_major_order(out.dim()), [&](const Tensor& x) {
          copy_into(c, x, a.B);
          if (should_use_lapack(n)) return solve_by_blas(triangles, x, a.upper, a.unitriangular);
          const auto solve =
              is_complex(dtype) ? solve_by_substitution<Complex> : solve_by_substitution<double>;
          solve(c, triangles, x, a.upper, a.unitriangular);
        });
      },
  .ref =
      [](const Args& a) {
        solution_shape(a.self, a.B, a.left);  // Checks the shapes.
        // X A = B is the same system as A^T X^T = B^T.
        return linalg_solve_triangular(a.self.mT(), a.B.mT(), !a.upper, !a.left, a.unitriangular).mT();
      },
  .vjp = {Arg::self | Arg::B, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            // The gradient of B is A^-H grad. That of A is -grad_B X^H, kept only where the solver reads A.
            const Tensor solved =
                linalg_solve_triangular(mH(a.self), b.grad, !a.upper, a.left, a.unitriangular);
            if (!b.needs(Arg::self)) return std::array{Tensor(), sum_to(solved, a.B)};
            const Tensor full_grad = -(a.left ? matmul(solved, mH(b.result)) : matmul(mH(b.result), solved));
            const int skipped = a.unitriangular ? 1 : 0;
            return std::array{sum_to(a.upper ? triu(full_grad, skipped) : tril(full_grad, -skipped), a.self),
                              sum_to(solved, a.B)};
          }},
};

TAPER_OP(triangular_solve,
         "aten::triangular_solve(Tensor self, Tensor A, bool upper=True, bool transpose=False, bool "
         "unitriangular=False) -> (Tensor solution, Tensor cloned_coefficient)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        solution_shape(a.A, a.self);  // Checks the shapes.
        const Tensor x = linalg_solve_triangular(a.transpose ? a.A.mT() : a.A, a.self, a.upper != a.transpose,
                                                 true, a.unitriangular);
        return std::array{x, a.A.expand(batch_sizes(x) + SizeList{-1, -1}).clone()};
      },
};

TAPER_OP(linalg_cholesky_ex,
         "aten::linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False) -> (Tensor L, "
         "Tensor info)"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        check_square(a.self);
        return std::array{column_major_spec(a.self.shape(), a.self.dtype()),
                          Spec{batch_shape(a.self), DType::int32}};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const bool use_lapack = should_use_lapack(a.self.size(-1));
        const Tensor work =
            column_major_copy(c, a.upper ? mH(a.self) : a.self,
                              use_lapack ? wide_type(a.self.dtype()) : widest_type(a.self.dtype()));
        const LapackBatch batch(work);
        const auto factor = [&](int64_t i) -> int32_t {
          if (use_lapack) return cpu::lapack(batch.dtype, "potrf", 'L', batch.n, batch.at(work, i), batch.n);
          if (is_complex(batch.dtype)) return cholesky_in_place(batch.at<Complex>(work, i), batch.n);
          return cholesky_in_place(batch.at<double>(work, i), batch.n);
        };
        // LAPACK has threads of its own.
        const Context context = use_lapack ? Context::serial() : c;
        context.parallel_for(batch.count, int64_t{batch.n} * batch.n * batch.n / 4,
                             [&](int64_t begin, int64_t end) {
                               for (int64_t i = begin; i < end; ++i) pointer<int32_t>(out[1])[i] = factor(i);
                             });
        // Some builds of LAPACK do not report a NaN as a failure.
        if (use_lapack) {
          const auto [has_nan, nan_index] = max(isnan(diagonals(work)), -1);
          copy_into(c, out[1], where(has_nan & (out[1] == 0), nan_index + 1, out[1]));
        }
        if (a.check_errors) _linalg_check_errors(out[1], "linalg.cholesky_ex", work.dim() == 2);
        copy_into(c, out[0], a.upper ? mH(tril(work)) : tril(work));
      },
  .vjp = {Arg::self, kResult,
          [](const Args& a, const Back& b) {
            // The gradient is L^-H middle L^-1, where `middle` is Hermitian with half the lower triangle of
            // L^H grad.
            const Tensor lower = a.upper ? mH(b.result) : b.result;
            const Tensor inner = matmul(mH(lower), a.upper ? mH(b.grad) : b.grad);
            const Tensor middle = (tril(inner) + mH(tril(inner, -1))) / 2;
            return linalg_solve_triangular(lower, linalg_solve_triangular(mH(lower), middle, true), false,
                                           false);
          }},
};

// Throws if any of LAPACK's `info` codes, one for each matrix, reports a failure.
TAPER_OP(_linalg_check_errors,
         "aten::_linalg_check_errors(Tensor info, str api_name, *, bool is_matrix) -> ()"){
  .tags = Tag::effect,
  .direct =
      [](const Args& a) {
        if (a.meta) return;
        const std::vector<int64_t> codes = a.info.to_vector<int64_t>();
        const char* pattern =
            a.api_name.find("cholesky") != std::string_view::npos
                ? "{} failed on matrix {}: its leading minor of order {} is not positive definite"
                : "{} failed on matrix {}: it is singular, as pivot {} is zero";
        for (size_t i = 0; i < codes.size(); ++i) check(codes[i] == 0, pattern, a.api_name, i, codes[i]);
      },
};

TAPER_OP(linalg_cholesky, "aten::linalg_cholesky(Tensor self, *, bool upper=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto [factor, info] = linalg_cholesky_ex(a.self, a.upper);
        _linalg_check_errors(info, "linalg.cholesky", a.self.dim() == 2);
        return factor;
      },
};

TAPER_OP(cholesky, "aten::cholesky(Tensor self, bool upper=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return linalg_cholesky(a.self, a.upper); },
};

TAPER_OP(cholesky_solve, "aten::cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const Tensor lower = a.upper ? mH(a.input2) : a.input2;
        return linalg_solve_triangular(mH(lower), linalg_solve_triangular(lower, a.self, false), true);
      },
  .vjp = {Arg::self | Arg::input2, Arg::input2 | kResult,
          [](const Args& a, const Back& b) {
            const Tensor solved = cholesky_solve(b.grad, a.input2, a.upper);
            const Tensor half = matmul(solved, mH(b.result));
            const Tensor lower = -matmul(half + mH(half), a.upper ? mH(a.input2) : a.input2);
            return std::array{sum_to(solved, a.self), sum_to(a.upper ? mH(lower) : lower, a.input2)};
          }},
};

TAPER_OP(cholesky_inverse, "aten::cholesky_inverse(Tensor self, bool upper=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_square(a.self);
        return cholesky_solve(identity_for(a.self), a.self, a.upper);
      },
};

}  // namespace taper::detail
