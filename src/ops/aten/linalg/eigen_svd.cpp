// Singular values and eigenvalues, and their vectors.
#include "ops/aten/linalg/matrices.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// LAPACK may loop for ever on these, or end the process.
Tensor finite_copy(const Context& c, const Tensor& t) {
  check(is_nonzero(all(isfinite(t))), "the matrices must not hold an infinity or a NaN");
  return in_columns(c, t, t.dtype());
}

void check_converged(int64_t item, int info) {
  check(info == 0, "the iteration did not converge on matrix {} (LAPACK's code is {})", item, info);
}

std::array<Spec, 2> eigen_specs(const Tensor& t, DType of_values, DType of_vectors, bool vectors) {
  check_square(t);
  check_matrices(t);
  return {Spec{t.shape().slice(0, t.dim() - 1), of_values},
          vectors ? columns_spec(t.shape(), of_vectors) : Spec{{0}, of_vectors}};
}

// Element (i, j) over values[j] - values[i], and zeros on the diagonal.
Tensor over_gaps(const Tensor& t, const Tensor& values) {
  const Tensor on_diagonal = eye(size_of(values, -1), DType::bool_);
  return masked_fill(t / masked_fill(values.unsqueeze(-2) - values.unsqueeze(-1), on_diagonal, 1),
                     on_diagonal, 0);
}

template <size_t kCount>
TensorList list_of(const std::array<Tensor, kCount>& tensors) {
  return {tensors.begin(), tensors.end()};
}

}  // namespace

// The values come first, so that the vectors' gradients stay undefined where they are not used.
TAPER_OP(singular_values,
         "taper::singular_values(Tensor A, bool vectors, bool full) -> (Tensor, Tensor, Tensor)"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        check_matrices(a.A);
        const Shape batch = batch_of(a.A);
        const int64_t k = shorter_side(a.A).value();
        const auto spec = [&](int64_t rows, int64_t columns) {
          return a.vectors ? columns_spec(batch + Shape{rows, columns}, a.A.dtype()) : Spec{{0}, a.A.dtype()};
        };
        return std::array{Spec{batch + Shape{k}, real_type(a.A.dtype())},
                          spec(a.A.size(-2), a.full ? a.A.size(-2) : k),
                          spec(a.full ? a.A.size(-1) : k, a.A.size(-1))};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const Matrices all(a.A);
        if (all.k == 0) {
          for (const Tensor& t : {out[1], out[2]}) copy_into(c, t, eye(t.size(-2), t.size(-1)));
          return;
        }
        const Tensor x = finite_copy(c, a.A);
        const int64_t k = all.k;
        const Tensor ints = allocate({{8 * k}, DType::int32});
        const Tensor reals =
            allocate({{is_complex(all.dtype) ? k * (5 * k + 2 * int64_t{std::max(all.m, all.n)} + 7) : 0},
                      out[0].dtype()});
        for (int64_t i = 0; i < all.count; ++i) {
          check_converged(i, all.with_workspace([&](void* work, int size) {
            const auto run = [&](auto... rest) {
              return cpu::lapack(all.dtype, "gesdd",
                                 !a.vectors ? 'N'
                                 : a.full   ? 'A'
                                            : 'S',
                                 all.m, all.n, all.at(x, i), all.m, all.at(out[0], i), all.at(out[1], i),
                                 all.m, all.at(out[2], i), a.full ? all.n : all.k, work, size, rest...);
            };
            return is_complex(all.dtype) ? run(pointer(reals), pointer(ints)) : run(pointer(ints));
          }));
        }
      },
  .vjp = {Arg::A, Arg::A | kResult,
          [](const Args& a, const Back& b) {
            const Tensor& s = b.result;
            const Size k = size_of(s, -1);
            const TensorList parts = a.vectors ? b.results : list_of(singular_values(a.A, true, false));
            const Tensor u = parts[1].slice(-1, 0, k);
            const Tensor vh = parts[2].slice(-2, 0, k);
            if (!a.vectors || (!b.grads[1].defined() && !b.grads[2].defined()))
              return matmul(u * b.grad.unsqueeze(-2), vh);
            const Tensor of_u = b.grads[1].defined() ? b.grads[1].slice(-1, 0, k) : zeros_like(u);
            const Tensor of_vh = b.grads[2].defined() ? b.grads[2].slice(-2, 0, k) : zeros_like(vh);
            const Tensor left = matmul(mH(u), of_u);
            const Tensor right = matmul(of_vh, mH(vh));
            const Tensor turn = left - mH(left);
            Tensor middle =
                over_gaps(turn * s.unsqueeze(-2) + s.unsqueeze(-1) * (mH(right) - right), square(s)) +
                diag_embed(b.grad);
            if (is_complex(u.dtype())) middle = middle + diag_embed(diagonals(turn) / (s * 2));
            // What lies outside the span of the vectors on the longer side.
            if (is_wide(a.A))
              return matmul(u, matmul(middle, vh) + (of_vh - matmul(right, vh)) / s.unsqueeze(-1));
            if (is_wide(a.A.mT()))
              return matmul(matmul(u, middle) + (of_u - matmul(u, left)) / s.unsqueeze(-2), vh);
            return matmul(matmul(u, middle), vh);
          }},
};

TAPER_OP(_linalg_svd,
         "aten::_linalg_svd(Tensor A, bool full_matrices=False, bool compute_uv=True, *, str? driver=None) "
         "-> (Tensor U, Tensor S, Tensor Vh)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check(!a.driver, "a driver can be chosen only on a GPU");
        const auto [s, u, vh] = singular_values(a.A, a.compute_uv, a.full_matrices);
        return std::array{u, s, vh};
      },
};

TAPER_OP(linalg_svd,
         "aten::linalg_svd(Tensor A, bool full_matrices=True, *, str? driver=None) -> (Tensor U, Tensor S, "
         "Tensor Vh)"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return _linalg_svd(a.A, a.full_matrices, true, a.driver); },
};
TAPER_OP(linalg_svdvals, "aten::linalg_svdvals(Tensor A, *, str? driver=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return _linalg_svd(a.A, false, false, a.driver)[1]; },
};

TAPER_OP(svd,
         "aten::svd(Tensor self, bool some=True, bool compute_uv=True) -> (Tensor U, Tensor S, Tensor V)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto [u, s, vh] = _linalg_svd(a.self, !a.some, a.compute_uv);
        const auto blank = [&](int64_t dim) {
          return a.self.new_zeros(batch_sizes(a.self) + SizeList::filled(2, size_of(a.self, dim)));
        };
        return a.compute_uv ? std::array{u, s, mH(vh)} : std::array{blank(-2), s, blank(-1)};
      },
};

TAPER_OP(_linalg_eigh,
         "aten::_linalg_eigh(Tensor A, str UPLO=\"L\", bool compute_v=True) -> (Tensor eigenvalues, Tensor "
         "eigenvectors)"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        check(a.UPLO == "L" || a.UPLO == "U" || a.UPLO == "l" || a.UPLO == "u",
              "UPLO must be 'L' or 'U', not '{}'", a.UPLO);
        return eigen_specs(a.A, real_type(a.A.dtype()), a.A.dtype(), a.compute_v);
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const Matrices all(a.A);
        const Tensor x = finite_copy(c, a.UPLO == "L" || a.UPLO == "l" ? tril(a.A) : triu(a.A));
        const int64_t n = all.n;
        const int int_count = cpu::lapack_int(5 * n + 3);
        const int real_count =
            cpu::lapack_int(is_complex(all.dtype) ? (a.compute_v ? 2 * n * n : 0) + 5 * n + 1 : 0);
        const Tensor ints = allocate({{int_count}, DType::int32});
        const Tensor reals = allocate({{real_count}, out[0].dtype()});
        for (int64_t i = 0; i < all.count; ++i) {
          check_converged(i, all.with_workspace([&](void* work, int size) {
            const auto run = [&](const char* name, auto... rest) {
              return cpu::lapack(all.dtype, name, a.compute_v ? 'V' : 'N', a.UPLO[0], all.n, all.at(x, i),
                                 all.n, all.at(out[0], i), work, size, rest..., pointer(ints), int_count);
            };
            return is_complex(all.dtype) ? run("heevd", pointer(reals), real_count) : run("syevd");
          }));
        }
        if (a.compute_v) copy_into(c, out[1], x);
      },
  .vjp = {Arg::A, Arg::A | kResult,
          [](const Args& a, const Back& b) {
            const Tensor v = a.compute_v ? b.results[1] : _linalg_eigh(a.A, a.UPLO)[1];
            if (!a.compute_v || !b.grads[1].defined()) return matmul(v * b.grad.unsqueeze(-2), mH(v));
            const Tensor inner = matmul(mH(v), b.grads[1]);
            return matmul(v,
                          matmul(over_gaps((inner - mH(inner)) / 2, b.result) + diag_embed(b.grad), mH(v)));
          }},
};

TAPER_OP(linalg_eigh,
         "aten::linalg_eigh(Tensor self, str UPLO=\"L\") -> (Tensor eigenvalues, Tensor eigenvectors)"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return _linalg_eigh(a.self, a.UPLO); },
};
TAPER_OP(linalg_eigvalsh, "aten::linalg_eigvalsh(Tensor self, str UPLO=\"L\") -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return _linalg_eigh(a.self, a.UPLO, false)[0]; },
};

TAPER_OP(eigenvalues, "taper::eigenvalues(Tensor A, bool vectors) -> (Tensor, Tensor)"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        return eigen_specs(a.A, complex_type(a.A.dtype()), complex_type(a.A.dtype()), a.vectors);
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const Matrices all(a.A);
        const Tensor x = finite_copy(c, a.A);
        const bool is_real = !is_complex(all.dtype);
        const Tensor parts =
            allocate({{2, all.count, all.n}, real_type(all.dtype)});  // Or, of a complex matrix, a workspace.
        const Tensor v = is_real && a.vectors ? empty_like(x) : out[1];
        for (int64_t i = 0; i < all.count; ++i) {
          check_converged(i, all.with_workspace([&](void* work, int size) {
            const auto run = [&](auto... rest) {
              return cpu::lapack(all.dtype, "geev", 'N', a.vectors ? 'V' : 'N', all.n, all.at(x, i), all.n,
                                 rest...);
            };
            return is_real ? run(all.at(parts.select(0, 0), i), all.at(parts.select(0, 1), i), work, 1,
                                 all.at(v, i), all.n, work, size)
                           : run(all.at(out[0], i), work, 1, all.at(v, i), all.n, work, size, pointer(parts));
          }));
        }
        if (!is_real) return;
        copy_into(c, out[0], complex(parts.select(0, 0), parts.select(0, 1)).view_as(out[0]));
        if (!a.vectors) return;
        // Two neighbouring columns hold the real and imaginary parts of a conjugate pair.
        const Tensor side = imag(out[0]).unsqueeze(-2);
        copy_into(c, out[1],
                  complex(where(side < 0, roll(v, {1}, {-1}), v),
                          where(side > 0, roll(v, {-1}, {-1}), where(side < 0, -v, 0))));
      },
  .vjp = {Arg::A, Arg::A | kResult,
          [](const Args& a, const Back& b) {
            const TensorList parts = a.vectors ? b.results : list_of(eigenvalues(a.A, true));
            const Tensor& v = parts[1];
            Tensor middle = diag_embed(b.grad);
            if (a.vectors && b.grads[1].defined()) {
              const Tensor inner = matmul(mH(v), b.grads[1]);
              middle = middle + over_gaps(inner - matmul(mH(v), v * real(diagonals(inner)).unsqueeze(-2)),
                                          conjugate(parts[0]));
            }
            return linalg_solve(mH(v), matmul(middle, mH(v)));
          }},
};

TAPER_OP(linalg_eig, "aten::linalg_eig(Tensor self) -> (Tensor eigenvalues, Tensor eigenvectors)"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return eigenvalues(a.self, true); },
};
TAPER_OP(linalg_eigvals, "aten::linalg_eigvals(Tensor self) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return eigenvalues(a.self, false)[0]; },
};

}  // namespace taper::detail
