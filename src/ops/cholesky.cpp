// The Cholesky factorization, and solving with it.
#include "ops/define.h"

namespace taper::detail {
namespace {

Shape column_major_order(int64_t rank) { return order_with_last(rank, rank - 2); }

void check_square(const Tensor& t) {
  check(t.dim() >= 2 && t.size(-1) == t.size(-2), "expected square matrices, but the shape is {}", t.shape());
  check(t.dtype() == DType::float32 || t.dtype() == DType::float64, "expected float32 or float64, not {}",
        t.dtype());
}

// Overwrites a row-major matrix with its lower factor. Returns 0, or the order of the first leading
// minor that is not positive definite.
int32_t factorize(double* m, int64_t n) {
  for (int64_t i = 0; i < n; ++i) {
    std::fill(m + i * n + i + 1, m + (i + 1) * n, 0.0);
    for (int64_t j = 0; j <= i; ++j) {
      double rest = m[i * n + j];
      for (int64_t k = 0; k < j; ++k) rest -= m[i * n + k] * m[j * n + k];
      if (j == i && !(rest > 0)) return static_cast<int32_t>(i + 1);
      m[i * n + j] = j == i ? std::sqrt(rest) : rest / m[j * n + j];
    }
  }
  return 0;
}

// Solves L L^T x = b in place.
void substitute(const double* l, double* x, int64_t n) {
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t k = 0; k < i; ++k) x[i] -= l[i * n + k] * x[k];
    x[i] /= l[i * n + i];
  }
  for (int64_t i = n - 1; i >= 0; --i) {
    x[i] /= l[i * n + i];
    for (int64_t k = 0; k < i; ++k) x[k] -= l[i * n + k] * x[i];
  }
}

}  // namespace

TAPER_OP(linalg_cholesky_ex,
         "aten::linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False) -> (Tensor L, "
         "Tensor info)"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        check_square(a.self);
        const Shape& shape = a.self.shape();
        return std::array{Spec{shape, a.self.dtype(), dense_strides(shape, column_major_order(shape.size()))},
                          Spec{shape.slice(0, shape.size() - 2), DType::int32}};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const Tensor work = (a.upper ? a.self.mT() : a.self).to(DType::float64, false, true, kContiguous);
        const int64_t n = work.size(-1);
        c.parallel_for(out[1].numel(), n * n * n / 4, [&](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i)
            pointer<int32_t>(out[1])[i] = factorize(pointer<double>(work) + i * n * n, n);
        });
        if (a.check_errors) _linalg_check_errors(out[1], "linalg.cholesky_ex", work.dim() == 2);
        copy_into(c, out[0], a.upper ? work.mT() : work);
      },
  .vjp = {Arg::self, kResult,
          [](const Args& a, const Back& b) {
            const Tensor lower = a.upper ? b.result.mT() : b.result;
            const Tensor inner = matmul(lower.mT(), a.upper ? b.grad.mT() : b.grad);
            const auto solved = [&](const Tensor& t) { return cholesky_solve(matmul(lower, t), lower).mT(); };
            return solved(solved((tril(inner) + tril(inner, -1).mT()) / 2));
          }},
};

TAPER_OP(_linalg_check_errors,
         "aten::_linalg_check_errors(Tensor info, str api_name, *, bool is_matrix) -> ()"){
  .tags = Tag::effect,
  .direct =
      [](const Args& a) {
        if (a.meta) return;
        const std::vector<int64_t> codes = a.info.to_vector<int64_t>();
        for (size_t i = 0; i < codes.size(); ++i) {
          check(codes[i] == 0,
                "{} failed on matrix {}: its leading minor of order {} is not positive definite", a.api_name,
                i, codes[i]);
        }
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

TAPER_OP(cholesky_solve, "aten::cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        check_square(a.input2);
        check(a.self.dim() >= 2 && a.self.size(-2) == a.input2.size(-1),
              "shape {} cannot be solved with a factor of shape {}", a.self.shape(), a.input2.shape());
        Shape stand_in = a.input2.shape();
        stand_in.back() = a.self.size(-1);
        const Shape shape = broadcast_shapes(a.self.shape(), stand_in);
        return Spec{shape, same_dtype(a.self, a.input2),
                    dense_strides(shape, column_major_order(shape.size()))};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const int64_t n = out.size(-2);
        const Tensor lower =
            dense((a.upper ? a.input2.mT() : a.input2).expand(out.shape().slice(0, out.dim() - 1) + Shape{n}),
                  DType::float64);
        write_as(c, out, DType::float64, column_major_order(out.dim()), [&](const Tensor& x) {
          copy_into(c, x, a.self);
          c.parallel_for(x.numel() / n, n * n, [&](int64_t begin, int64_t end) {
            for (int64_t i = begin; i < end; ++i)
              substitute(pointer<double>(lower) + i / x.size(-1) * n * n, pointer<double>(x) + i * n, n);
          });
        });
      },
  .vjp = {Arg::self | Arg::input2, Arg::input2 | kResult,
          [](const Args& a, const Back& b) {
            const Tensor solved = cholesky_solve(b.grad, a.input2, a.upper);
            const Tensor half = matmul(solved, b.result.mT());
            const Tensor lower = -matmul(half + half.mT(), a.upper ? a.input2.mT() : a.input2);
            return std::array{sum_to(solved, a.self), sum_to(a.upper ? lower.mT() : lower, a.input2)};
          }},
};

}  // namespace taper::detail
