// The singular value decomposition and eigendecompositions. LAPACK computes them, one matrix at a time.
#include "ops/aten/linalg/matrices.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// A copy for LAPACK to overwrite. An infinity or a NaN could make LAPACK loop forever or end the process.
Tensor finite_copy(const Context& c, const Tensor& t) {
  check(is_nonzero(all(isfinite(t))), "the matrices must not hold an infinity or a NaN");
  return column_major_copy(c, t, t.dtype());
}

void check_converged(int64_t item, int info) {
  check(info == 0, "the iteration did not converge on matrix {} (LAPACK's code is {})", item, info);
}

std::array<Spec, 2> eigen_specs(const Tensor& t, DType values_dtype, DType vectors_dtype, bool vectors) {
  check_square(t);
  check_lapack_matrices(t);
  return {Spec{t.shape().slice(0, t.dim() - 1), values_dtype},
          vectors ? column_major_spec(t.shape(), vectors_dtype) : Spec{{0}, vectors_dtype}};
}

// Divides element (i, j) by values[j] - values[i], and zeroes the diagonal. The gradient of a decomposition's
// vectors always has this term, so it is not finite where two values are equal.
Tensor divide_by_gaps(const Tensor& t, const Tensor& values) {
  const Tensor on_diagonal = eye(size_of(values, -1), DType::bool_);
  return masked_fill(t / masked_fill(values.unsqueeze(-2) - values.unsqueeze(-1), on_diagonal, 1),
                     on_diagonal, 0);
}

template <size_t kCount>
TensorList to_tensor_list(const std::array<Tensor, kCount>& tensors) {
  return {tensors.begin(), tensors.end()};
}

}  // namespace

// Returns (S, U, Vh). Autograd always defines the first result's gradient. With S first, the gradients of U
// and Vh stay undefined if nothing used them, and the rule below can skip their unstable terms.
TAPER_OP(singular_values,
         "taper::singular_values(Tensor A, bool vectors, bool full) -> (Tensor, Tensor, Tensor)"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        check_lapack_matrices(a.A);
        const Shape batch = batch_shape(a.A);
        const int64_t k = shorter_side(a.A).value();
        const auto spec = [&](int64_t rows, int64_t columns) {
          return a.vectors ? column_major_spec(batch + Shape{rows, columns}, a.A.dtype())
                           : Spec{{0}, a.A.dtype()};
        };
        return std::array{Spec{batch + Shape{k}, real_type(a.A.dtype())},
                          spec(a.A.size(-2), a.full ? a.A.size(-2) : k),
                          spec(a.full ? a.A.size(-1) : k, a.A.size(-1))};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const LapackBatch batch(a.A);
        // An empty matrix has no singular values, and its full U and Vh are identities.
        if (batch.k == 0) {
          for (const Tensor& t : {out[1], out[2]}) copy_into(c, t, eye(t.size(-2), t.size(-1)));
          return;
        }
        const Tensor x = finite_copy(c, a.A);
        const int64_t k = batch.k;
        // The workspace sizes cover the minimums that gesdd documents.
        const Tensor int_work = allocate({{8 * k}, DType::int32});
        const int64_t real_count =
            is_complex(batch.dtype) ? k * (5 * k + 2 * int64_t{std::max(batch.m, batch.n)} + 7) : 0;
        const Tensor real_work = allocate({{real_count}, out[0].dtype()});
        char job = 'N';  // gesdd computes no vectors, all of them, or the first k.
        if (a.vectors) job = a.full ? 'A' : 'S';
        for (int64_t i = 0; i < batch.count; ++i) {
          check_converged(i, batch.with_workspace([&](void* work, int size) {
            const auto run = [&](auto... rest) {
              return cpu::lapack(batch.dtype, "gesdd", job, batch.m, batch.n, batch.at(x, i), batch.m,
                                 batch.at(out[0], i), batch.at(out[1], i), batch.m, batch.at(out[2], i),
                                 a.full ? batch.n : batch.k, work, size, rest...);
            };
            return is_complex(batch.dtype) ? run(pointer(real_work), pointer(int_work))
                                           : run(pointer(int_work));
          }));
        }
      },
  .vjp = {Arg::A, Arg::A | kResult,
          [](const Args& a, const Back& b) {
            const Tensor& s = b.result;
            const Size k = size_of(s, -1);
            const TensorList parts =
                a.vectors ? b.results : to_tensor_list(singular_values(a.A, true, false));
            const Tensor u = parts[1].slice(-1, 0, k);
            const Tensor vh = parts[2].slice(-2, 0, k);
            // If only S was used, the gradient is U diag(grad) Vh.
            if (!a.vectors || (!b.grads[1].defined() && !b.grads[2].defined()))
              return matmul(u * b.grad.unsqueeze(-2), vh);
            const Tensor grad_u = b.grads[1].defined() ? b.grads[1].slice(-1, 0, k) : zeros_like(u);
            const Tensor grad_vh = b.grads[2].defined() ? b.grads[2].slice(-2, 0, k) : zeros_like(vh);
            // Otherwise it is U middle Vh, where `middle` adds the rotation of the vectors among themselves.
            const Tensor left = matmul(mH(u), grad_u);
            const Tensor right = matmul(grad_vh, mH(vh));
            const Tensor skew = left - mH(left);
            Tensor middle =
                divide_by_gaps(skew * s.unsqueeze(-2) + s.unsqueeze(-1) * (mH(right) - right), square(s)) +
                diag_embed(b.grad);
            if (is_complex(u.dtype())) middle = middle + diag_embed(diagonals(skew) / (s * 2));
            // For a matrix that is not square, add the part of the gradient outside the span of the longer
            // vectors.
            if (is_wide(a.A))
              return matmul(u, matmul(middle, vh) + (grad_vh - matmul(right, vh)) / s.unsqueeze(-1));
            if (is_wide(a.A.mT()))
              return matmul(matmul(u, middle) + (grad_u - matmul(u, left)) / s.unsqueeze(-2), vh);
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
        // Without compute_uv, torch.svd returns zeros for U and V.
        const auto zero_square = [&](int64_t dim) {
          return a.self.new_zeros(batch_sizes(a.self) + SizeList::filled(2, size_of(a.self, dim)));
        };
        return a.compute_uv ? std::array{u, s, mH(vh)} : std::array{zero_square(-2), s, zero_square(-1)};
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
        const LapackBatch batch(a.A);
        const Tensor x = finite_copy(c, a.UPLO == "L" || a.UPLO == "l" ? tril(a.A) : triu(a.A));
        const int64_t n = batch.n;
        // The workspace sizes cover the minimums that syevd and heevd document.
        const int int_count = cpu::lapack_int(5 * n + 3);
        const int real_count =
            cpu::lapack_int(is_complex(batch.dtype) ? (a.compute_v ? 2 * n * n : 0) + 5 * n + 1 : 0);
        const Tensor int_work = allocate({{int_count}, DType::int32});
        const Tensor real_work = allocate({{real_count}, out[0].dtype()});
        for (int64_t i = 0; i < batch.count; ++i) {
          check_converged(i, batch.with_workspace([&](void* work, int size) {
            const auto run = [&](const char* name, auto... rest) {
              return cpu::lapack(batch.dtype, name, a.compute_v ? 'V' : 'N', a.UPLO[0], batch.n,
                                 batch.at(x, i), batch.n, batch.at(out[0], i), work, size, rest...,
                                 pointer(int_work), int_count);
            };
            return is_complex(batch.dtype) ? run("heevd", pointer(real_work), real_count) : run("syevd");
          }));
        }
        if (a.compute_v) copy_into(c, out[1], x);
      },
  .vjp = {Arg::A, Arg::A | kResult,
          [](const Args& a, const Back& b) {
            const Tensor v = a.compute_v ? b.results[1] : _linalg_eigh(a.A, a.UPLO)[1];
            if (!a.compute_v || !b.grads[1].defined()) return matmul(v * b.grad.unsqueeze(-2), mH(v));
            // The gradient is V (diag(grad) + the rotation of the eigenvectors among themselves) V^H.
            const Tensor inner = matmul(mH(v), b.grads[1]);
            const Tensor middle = divide_by_gaps((inner - mH(inner)) / 2, b.result) + diag_embed(b.grad);
            return matmul(v, matmul(middle, mH(v)));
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

// The eigenvalues and right eigenvectors of a general matrix. Both are complex, even for a real matrix.
TAPER_OP(eigenvalues, "taper::eigenvalues(Tensor A, bool vectors) -> (Tensor, Tensor)"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        return eigen_specs(a.A, complex_type(a.A.dtype()), complex_type(a.A.dtype()), a.vectors);
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const LapackBatch batch(a.A);
        const Tensor x = finite_copy(c, a.A);
        const bool is_real = !is_complex(batch.dtype);
        // For a real matrix, geev puts the real and imaginary parts of the eigenvalues here. For a complex
        // matrix this is a workspace.
        const Tensor parts = allocate({{2, batch.count, batch.n}, real_type(batch.dtype)});
        const Tensor v = is_real && a.vectors ? empty_like(x) : out[1];
        for (int64_t i = 0; i < batch.count; ++i) {
          check_converged(i, batch.with_workspace([&](void* work, int size) {
            const auto run = [&](auto... rest) {
              return cpu::lapack(batch.dtype, "geev", 'N', a.vectors ? 'V' : 'N', batch.n, batch.at(x, i),
                                 batch.n, rest...);
            };
            // The left eigenvectors are not computed, so `work` stands in for their array.
            return is_real ? run(batch.at(parts.select(0, 0), i), batch.at(parts.select(0, 1), i), work, 1,
                                 batch.at(v, i), batch.n, work, size)
                           : run(batch.at(out[0], i), work, 1, batch.at(v, i), batch.n, work, size,
                                 pointer(parts));
          }));
        }
        if (!is_real) return;
        copy_into(c, out[0], complex(parts.select(0, 0), parts.select(0, 1)).view_as(out[0]));
        if (!a.vectors) return;
        // For a conjugate pair of eigenvalues, geev stores the eigenvector's real part in the first column of
        // the two, whose eigenvalue has a positive imaginary part, and its imaginary part in the second.
        const Tensor side = imag(out[0]).unsqueeze(-2);
        const Tensor real_part = where(side < 0, roll(v, {1}, {-1}), v);
        const Tensor imaginary_part = where(side > 0, roll(v, {-1}, {-1}), where(side < 0, -v, 0));
        copy_into(c, out[1], complex(real_part, imaginary_part));
      },
  .vjp = {Arg::A, Arg::A | kResult,
          [](const Args& a, const Back& b) {
            const TensorList parts = a.vectors ? b.results : to_tensor_list(eigenvalues(a.A, true));
            const Tensor& v = parts[1];
            // The gradient is V^-H middle V^H. The subtraction accounts for the eigenvectors' unit length.
            Tensor middle = diag_embed(b.grad);
            if (a.vectors && b.grads[1].defined()) {
              const Tensor inner = matmul(mH(v), b.grads[1]);
              middle =
                  middle + divide_by_gaps(inner - matmul(mH(v), v * real(diagonals(inner)).unsqueeze(-2)),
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
