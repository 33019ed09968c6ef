// The LU and LDL factorizations, and the solvers, inverses and determinants that are built on them. Pivots
// are in LAPACK's form: pivots[i] is the 1-based row that was exchanged with row i.
#include <numeric>

#include "ops/aten/linalg/matrices.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

void check_pivots(const Tensor& factors, const Tensor& pivots) {
  check(is_integral(pivots.dtype()) && factors.dim() >= 2 &&
            pivots.shape() == factors.shape().slice(0, factors.dim() - 1),
        "pivots of {} and shape {} do not belong to factors of shape {}", pivots.dtype(), pivots.shape(),
        factors.shape());
}

// -1 if the pivots exchange rows an odd number of times, and otherwise 1.
Tensor permutation_sign(const Tensor& pivots) {
  const Tensor exchanges = sum(pivots != arange(size_of(pivots, -1)) + 1, {-1});
  return 1 - remainder(exchanges, 2) * 2;
}

Tensor determinant(const Tensor& lu, const Tensor& pivots) {
  return prod(diagonals(lu), -1) * permutation_sign(pivots);
}

}  // namespace

TAPER_OP(linalg_lu_factor_ex,
         "aten::linalg_lu_factor_ex(Tensor A, *, bool pivot=True, bool check_errors=False) -> (Tensor LU, "
         "Tensor pivots, Tensor info)"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        check_lapack_matrices(a.A);
        check(a.pivot, "LU without pivoting is not supported");
        return std::array{column_major_spec(a.A.shape(), a.A.dtype()),
                          Spec{batch_shape(a.A) + Shape{shorter_side(a.A).value()}, DType::int32},
                          Spec{batch_shape(a.A), DType::int32}};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const LapackBatch batch(a.A);
        copy_into(c, out[0], a.A);
        for (int64_t i = 0; i < batch.count; ++i) {
          int& info = *batch.at<int>(out[2], i);
          info = 0;
          if (batch.k == 0) continue;
          info = cpu::lapack(batch.dtype, "getrf", batch.m, batch.n, batch.at(out[0], i), batch.m,
                             batch.at(out[1], i));
        }
        if (a.check_errors) _linalg_check_errors(out[2], "linalg.lu_factor_ex", a.A.dim() == 2);
      },
  .vjp = {Arg::A, kResult,
          [](const Args&, const Back& b) {
            // The result packs L below the diagonal and U on and above it, and so does its gradient.
            const auto [p, l, u] = lu_unpack(b.result, b.results[1]);
            const Size k = shorter_side(b.result);
            const Tensor grad_l = tril(b.grad, -1);
            const Tensor grad_u = triu(b.grad);
            const Tensor difference =
                matmul(mH(l), grad_l.slice(-1, 0, k)) - matmul(grad_u.slice(-2, 0, k), mH(u));
            // These multiply by L^-H on the left and by U^-H on the right, using the square part of each
            // factor.
            const auto solve_with_l = [&, l = l](const Tensor& t) {
              return linalg_solve_triangular(mH(l.slice(-2, 0, k)), t, true, true, true);
            };
            const auto solve_with_u = [&, u = u](const Tensor& t) {
              return linalg_solve_triangular(mH(u.slice(-1, 0, k)), t, false, false);
            };
            const SizeList sizes = sizes_of(b.result);
            if (is_wide(b.result))
              return matmul(p, solve_with_l(pad_to(solve_with_u(tril(difference, -1)), sizes) + grad_u));
            return matmul(p, solve_with_u(grad_l - pad_to(solve_with_l(triu(difference)), sizes)));
          }},
};

// Turns pivots into a permutation: row i of L U is row result[i] of the matrix that was factored.
TAPER_OP(row_order, "taper::row_order(Tensor pivots, SymInt rows) -> Tensor"){
  .meta =
      [](const Args& a) {
        check(a.pivots.dim() > 0 && a.pivots.dtype() == DType::int32 && a.pivots.size(-1) <= a.rows.value(),
              "expected int32 pivots for {} rows, not {} of shape {}", a.rows.value(), a.pivots.dtype(),
              a.pivots.shape());
        return Spec{a.pivots.shape().slice(0, a.pivots.dim() - 1) + Shape{a.rows.value()}, DType::int64};
      },
  .cpu =
      [](const Context&, const Args& a, const Tensor& out) {
        const Tensor pivots = as_dense(a.pivots, DType::int64);
        const int64_t rows = out.size(-1);
        const int64_t* next = pointer<int64_t>(pivots);
        for (int64_t start = 0; start < out.numel(); start += rows) {
          int64_t* order = pointer<int64_t>(out) + start;
          std::iota(order, order + rows, 0);
          for (int64_t i = 0; i < pivots.size(-1); ++i, ++next) {
            check(*next >= 1 && *next <= rows, "pivots must be from 1 to {}, but one is {}", rows, *next);
            std::swap(order[i], order[*next - 1]);
          }
        }
      },
};

TAPER_OP(lu_unpack,
         "aten::lu_unpack(Tensor LU_data, Tensor LU_pivots, bool unpack_data=True, bool unpack_pivots=True) "
         "-> (Tensor P, Tensor L, Tensor U)"){
  .ref =
      [](const Args& a) {
        check_rank(a.LU_data, 2, kMaxRank);
        const Size rows = size_of(a.LU_data, -2);
        const Size k = shorter_side(a.LU_data);
        const DType dtype = a.LU_data.dtype();
        const auto unset = [&] { return a.LU_data.new_zeros({0}); };
        const Tensor p =
            a.unpack_pivots
                ? (arange(rows).unsqueeze(1) == row_order(a.LU_pivots, rows).unsqueeze(-2)).to(dtype)
                : unset();
        if (!a.unpack_data) return std::array{p, unset(), unset()};
        return std::array{p, tril(a.LU_data.slice(-1, 0, k), -1) + eye(rows, k, dtype),
                          triu(a.LU_data.slice(-2, 0, k))};
      },
};

TAPER_OP(linalg_lu_factor,
         "aten::linalg_lu_factor(Tensor A, *, bool pivot=True) -> (Tensor LU, Tensor pivots)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto [lu, pivots, info] = linalg_lu_factor_ex(a.A, a.pivot);
        _linalg_check_errors(info, "linalg.lu_factor", a.A.dim() == 2);
        return std::array{lu, pivots};
      },
};

TAPER_OP(_lu_with_info,
         "aten::_lu_with_info(Tensor self, bool pivot=True, bool check_errors=True) -> (Tensor LU, Tensor "
         "pivots, Tensor info)"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return linalg_lu_factor_ex(a.self, a.pivot); },
};

TAPER_OP(linalg_lu, "aten::linalg_lu(Tensor A, *, bool pivot=True) -> (Tensor P, Tensor L, Tensor U)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto [lu, pivots, info] = linalg_lu_factor_ex(a.A, a.pivot);
        return lu_unpack(lu, pivots);
      },
};

TAPER_OP(linalg_lu_solve,
         "aten::linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False) "
         "-> Tensor"){
  .tags = Tag::autocast_whole,
  .ref =
      [](const Args& a) {
        solution_shape(a.LU, a.B, a.left);  // Checks the shapes.
        check_pivots(a.LU, a.pivots);
        if (!a.left) return mH(linalg_lu_solve(a.LU, a.pivots, mH(a.B), true, !a.adjoint));
        const Tensor order = row_order(a.pivots, size_of(a.LU, -1));
        const auto reordered = [](const Tensor& t, const Tensor& rows) {
          const TensorList both = broadcast_tensors({t, rows.unsqueeze(-1)});
          return both[0].gather(-2, both[1]);
        };
        if (!a.adjoint) {
          // A = P L U, so permute B, solve with the unit lower triangle, and then with the upper triangle.
          const Tensor y = linalg_solve_triangular(a.LU, reordered(a.B, order), /*upper=*/false,
                                                   /*left=*/true, /*unitriangular=*/true);
          return linalg_solve_triangular(a.LU, y, /*upper=*/true);
        }
        // A^H = U^H L^H P^T, so the same steps run in reverse.
        const Tensor lu_adjoint = mH(a.LU);
        const Tensor y = linalg_solve_triangular(lu_adjoint, a.B, /*upper=*/false);
        const Tensor x =
            linalg_solve_triangular(lu_adjoint, y, /*upper=*/true, /*left=*/true, /*unitriangular=*/true);
        return reordered(x, argsort(order));
      },
};

TAPER_OP(lu_solve, "aten::lu_solve(Tensor self, Tensor LU_data, Tensor LU_pivots) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return linalg_lu_solve(a.LU_data, a.LU_pivots, a.self); },
};

TAPER_OP(_linalg_solve_ex,
         "aten::_linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False) -> (Tensor "
         "result, Tensor LU, Tensor pivots, Tensor info)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_square(a.A);
        const auto [lu, pivots, info] = linalg_lu_factor_ex(a.A, true, a.check_errors);
        if (!is_vector_rhs(a.A, a.B))
          return std::array{linalg_lu_solve(lu, pivots, a.B, a.left), lu, pivots, info};
        check(a.left, "a vector cannot be solved for from the right. Give it a dimension of size 1");
        return std::array{linalg_lu_solve(lu, pivots, a.B.unsqueeze(-1)).squeeze(-1), lu, pivots, info};
      },
};

TAPER_OP(linalg_solve_ex,
         "aten::linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False) -> (Tensor "
         "result, Tensor info)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto [x, lu, pivots, info] = _linalg_solve_ex(a.A, a.B, a.left, a.check_errors);
        return std::array{x, info};
      },
};

TAPER_OP(linalg_solve, "aten::linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto [x, info] = linalg_solve_ex(a.A, a.B, a.left);
        _linalg_check_errors(info, "linalg.solve", a.A.dim() == 2);
        return x;
      },
};

TAPER_OP(linalg_inv_ex,
         "aten::linalg_inv_ex(Tensor A, *, bool check_errors=False) -> (Tensor inverse, Tensor info)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_square(a.A);
        const auto [lu, pivots, info] = linalg_lu_factor_ex(a.A, true, a.check_errors);
        return std::array{linalg_lu_solve(lu, pivots, identity_for(a.A)), info};
      },
  .vjp = {Arg::A, kResult,
          [](const Args&, const Back& b) { return -matmul(mH(b.result), matmul(b.grad, mH(b.result))); }},
};

TAPER_OP(linalg_inv, "aten::linalg_inv(Tensor A) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto [x, info] = linalg_inv_ex(a.A);
        _linalg_check_errors(info, "linalg.inv", a.A.dim() == 2);
        return x;
      },
};

TAPER_OP(inverse, "aten::inverse(Tensor self) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return linalg_inv(a.self); },
};

TAPER_OP(_linalg_det, "aten::_linalg_det(Tensor A) -> (Tensor result, Tensor LU, Tensor pivots)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_square(a.A);
        const auto [lu, pivots, info] = linalg_lu_factor_ex(a.A);
        return std::array{determinant(lu, pivots), lu, pivots};
      },
  .vjp = {Arg::A, Arg::A,
          [](const Args& a, const Back& b) {
            // The gradient is det(A) A^-H. For a singular matrix, replacing each zero pivot by epsilon gives
            // a nearby matrix that can be inverted, and whose cofactors are almost the same.
            const auto [lu, pivots, info] = linalg_lu_factor_ex(a.A);
            const Tensor perturbed =
                lu + diag_embed((diagonals(lu) == 0).to(lu.dtype()) * epsilon_of(lu.dtype()));
            return linalg_lu_solve(perturbed, pivots, identity_for(lu), true, true) *
                   (b.grad * conjugate(determinant(perturbed, pivots))).unsqueeze(-1).unsqueeze(-1);
          }},
};

TAPER_OP(linalg_det, "aten::linalg_det(Tensor A) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return _linalg_det(a.A)[0]; },
};
TAPER_OP(det, "aten::det(Tensor self) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return linalg_det(a.self); },
};

TAPER_OP(_linalg_slogdet,
         "aten::_linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet, Tensor LU, Tensor pivots)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_square(a.A);
        const auto [lu, pivots, info] = linalg_lu_factor_ex(a.A);
        const Tensor d = diagonals(lu);
        return std::array{prod(sgn(d), -1) * permutation_sign(pivots), sum(log(abs(d)), {-1}), lu, pivots};
      },
};

TAPER_OP(linalg_slogdet, "aten::linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto [phase, logabsdet, lu, pivots] = _linalg_slogdet(a.A);
        return std::array{phase, logabsdet};
      },
};

TAPER_OP(slogdet, "aten::slogdet(Tensor self) -> (Tensor sign, Tensor logabsdet)"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return linalg_slogdet(a.self); },
};

TAPER_OP(logdet, "aten::logdet(Tensor self) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto [phase, logabsdet] = linalg_slogdet(a.self);
        return is_complex(phase.dtype()) ? log(phase) + logabsdet : where(phase < 0, std::nan(""), logabsdet);
      },
};

TAPER_OP(linalg_tensorinv, "aten::linalg_tensorinv(Tensor self, int ind=2) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check(a.ind > 0 && a.ind <= a.self.dim(), "ind must be from 1 to {}, not {}", a.self.dim(), a.ind);
        const SizeList rows = sizes_of(a.self).slice(0, a.ind);
        const SizeList columns = sizes_of(a.self).slice(a.ind, a.self.dim());
        return linalg_inv(a.self.reshape({product(rows), product(columns)})).reshape(columns + rows);
      },
};

TAPER_OP(linalg_tensorsolve,
         "aten::linalg_tensorsolve(Tensor self, Tensor other, int[]? dims=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const int64_t rank = a.self.dim();
        check_rank(a.other, 0, rank, "the right-hand side");
        const Shape moved = a.dims.value_or(Shape());
        const Tensor x = a.self.movedim(
            moved, row_major_order(rank).slice(std::max<int64_t>(rank - moved.size(), 0), rank));
        const SizeList sizes = sizes_of(x).slice(a.other.dim(), rank);
        return linalg_solve(x.reshape({numel_of(a.other), product(sizes)}), a.other.flatten()).reshape(sizes);
      },
};

TAPER_OP(linalg_ldl_factor_ex,
         "aten::linalg_ldl_factor_ex(Tensor self, *, bool hermitian=False, bool check_errors=False) -> "
         "(Tensor LD, Tensor pivots, Tensor info)"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        check_square(a.self);
        check_lapack_matrices(a.self);
        return std::array{column_major_spec(a.self.shape(), a.self.dtype()),
                          Spec{batch_shape(a.self) + Shape{a.self.size(-1)}, DType::int32},
                          Spec{batch_shape(a.self), DType::int32}};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const LapackBatch batch(a.self);
        copy_into(c, out[0], tril(a.self));
        for (int64_t i = 0; i < batch.count; ++i) {
          *batch.at<int>(out[2], i) = batch.n == 0 ? 0 : batch.with_workspace([&](void* work, int size) {
            return cpu::lapack(batch.dtype, a.hermitian && is_complex(batch.dtype) ? "hetrf" : "sytrf", 'L',
                               batch.n, batch.at(out[0], i), batch.n, batch.at(out[1], i), work, size);
          });
        }
        if (a.check_errors) _linalg_check_errors(out[2], "linalg.ldl_factor_ex", a.self.dim() == 2);
      },
};

TAPER_OP(linalg_ldl_factor,
         "aten::linalg_ldl_factor(Tensor self, *, bool hermitian=False) -> (Tensor LD, Tensor pivots)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto [ld, pivots, info] = linalg_ldl_factor_ex(a.self, a.hermitian, true);
        return std::array{ld, pivots};
      },
};

TAPER_OP(linalg_ldl_solve,
         "aten::linalg_ldl_solve(Tensor LD, Tensor pivots, Tensor B, *, bool hermitian=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        check_lapack_matrices(a.LD);
        check_pivots(a.LD, a.pivots);
        return column_major_spec(solution_shape(a.LD, a.B), a.B.dtype());
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const LapackBatch batch(out);
        const Tensor ld =
            column_major_copy(c, a.LD.expand(batch_shape(out) + Shape{batch.m, batch.m}), batch.dtype);
        const Tensor pivots = as_dense(a.pivots.expand(batch_shape(out) + Shape{batch.m}), DType::int32);
        copy_into(c, out, a.B);
        for (int64_t i = 0; i < batch.count; ++i) {
          const int* p = batch.at<int>(pivots, i);
          // LAPACK trusts the pivots as indices, so check them. Two equal negative pivots mark a 2 x 2 block.
          for (int row = 0; row < batch.m; row += p[row] < 0 ? 2 : 1) {
            const bool is_in_range = p[row] != 0 && p[row] >= -batch.m && p[row] <= batch.m;
            const bool is_complete = p[row] > 0 || (row + 1 < batch.m && p[row + 1] == p[row]);
            check(is_in_range && is_complete, "pivot {} is {}, which no LDL factorization of order {} gives",
                  row, p[row], batch.m);
          }
          cpu::lapack(batch.dtype, a.hermitian && is_complex(batch.dtype) ? "hetrs" : "sytrs", 'L', batch.m,
                      batch.n, batch.at(ld, i), batch.m, p, batch.at(out, i), batch.m);
        }
      },
};

}  // namespace taper::detail
