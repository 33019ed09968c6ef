// The QR factorization, and products of Householder reflections.
#include "ops/aten/linalg/matrices.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Returns Q x, or Q^H x, where Q is the product of the reflections that geqrf stored in `packed` and `tau`.
// It uses the compact WY form, Q = I - V T V^H with a triangular T, so it needs no loop over the reflections.
Tensor apply_reflections(const Tensor& packed, const Tensor& tau, const Tensor& x, bool adjoint) {
  check_same_dtype(packed, tau);
  check(tau.dim() == packed.dim() - 1 && tau.shape().slice(0, tau.dim() - 1) == batch_shape(packed) &&
            tau.size(-1) <= shorter_side(packed).example_(),
        "tau of shape {} does not belong to reflections of shape {}", tau.shape(), packed.shape());
  const Size count = size_of(tau, -1);
  const Tensor v = tril(packed.slice(-1, 0, count), -1) + eye(size_of(packed, -2), count, packed.dtype());
  const Tensor t =
      linalg_solve_triangular(tau.unsqueeze(-1) * matmul(mH(v), v), diag_embed(tau), true, true, true);
  return x - matmul(v, matmul(adjoint ? mH(t) : t, matmul(mH(v), x)));
}

}  // namespace

TAPER_OP(geqrf, "aten::geqrf(Tensor self) -> (Tensor a, Tensor tau)"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        check_lapack_matrices(a.self);
        return std::array{column_major_spec(a.self.shape(), a.self.dtype()),
                          Spec{batch_shape(a.self) + Shape{shorter_side(a.self).value()}, a.self.dtype()}};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const LapackBatch batch(a.self);
        copy_into(c, out[0], a.self);
        for (int64_t i = 0; i < batch.count; ++i)
          batch.with_workspace([&](void* work, int size) {
            return cpu::lapack(batch.dtype, "geqrf", batch.m, batch.n, batch.at(out[0], i), batch.m,
                               batch.at(out[1], i), work, size);
          });
      },
};

TAPER_OP(linalg_householder_product, "aten::linalg_householder_product(Tensor input, Tensor tau) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_lapack_matrices(a.input);
        check(a.input.size(-2) >= a.input.size(-1), "shape {} has fewer rows than columns", a.input.shape());
        return apply_reflections(a.input, a.tau,
                                 eye(size_of(a.input, -2), size_of(a.input, -1), a.input.dtype()), false);
      },
};

TAPER_OP(orgqr, "aten::orgqr(Tensor self, Tensor input2) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return linalg_householder_product(a.self, a.input2); },
};

TAPER_OP(ormqr,
         "aten::ormqr(Tensor self, Tensor input2, Tensor input3, bool left=True, bool transpose=False) -> "
         "Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_lapack_matrices(a.self);
        check_lapack_matrices(a.input3);
        check(batch_shape(a.self) == batch_shape(a.input3), "the batches of shapes {} and {} differ",
              a.self.shape(), a.input3.shape());
        return a.left ? apply_reflections(a.self, a.input2, a.input3, a.transpose)
                      : mH(apply_reflections(a.self, a.input2, mH(a.input3), !a.transpose));
      },
};

TAPER_OP(linalg_qr, "aten::linalg_qr(Tensor A, str mode=\"reduced\") -> (Tensor Q, Tensor R)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check(a.mode == "reduced" || a.mode == "complete" || a.mode == "r",
              "mode must be 'reduced', 'complete' or 'r', not '{}'", a.mode);
        const auto [packed, tau] = geqrf(a.A);
        const Size rows = size_of(a.A, -2);
        const Size kept = a.mode == "complete" ? rows : shorter_side(a.A);
        return std::array{a.mode == "r" ? a.A.new_zeros({0})
                                        : apply_reflections(packed, tau, eye(rows, kept, a.A.dtype()), false),
                          triu(packed.slice(-2, 0, kept))};
      },
  .vjp = {Arg::A, kResult,
          [](const Args& a, const Back& b) {
            const Tensor& q = b.results[0];
            const Tensor& r = b.results[1];
            check(a.mode != "r" && size_of(r, -2).value() <= size_of(r, -1).value(),
                  "mode '{}' has no gradient for shape {}. Use 'reduced'", a.mode, a.A.shape());
            const Tensor grad_r = b.grads[1].defined() ? b.grads[1] : zeros_like(r);
            const Tensor x = matmul(grad_r, mH(r)) - matmul(mH(q), b.grad);
            // Multiplies by R^-H on the right, using the square part of R.
            const auto solve_with_r = [&](const Tensor& t) {
              return linalg_solve_triangular(mH(r.slice(-1, 0, size_of(r, -2))), t, false, false);
            };
            const auto halve_diagonal = [](const Tensor& t) { return t - diag_embed(diagonals(t)) / 2; };
            if (!is_wide(r)) return solve_with_r(matmul(q, halve_diagonal(triu(x) + mH(triu(x)))) + b.grad);
            return matmul(q, pad_to(solve_with_r(halve_diagonal(tril(mH(x) - x))), sizes_of(r)) + grad_r);
          }},
};

TAPER_OP(qr, "aten::qr(Tensor self, bool some=True) -> (Tensor Q, Tensor R)"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return linalg_qr(a.self, a.some ? "reduced" : "complete"); },
};

}  // namespace taper::detail
