// Functions of whole matrices: norms, ranks, pseudo-inverses, powers and the exponential.
#include "ops/aten/linalg/matrices.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

void check_norm_dims(const Tensor& t, const Shape& dims) {
  check_rank(t, 2, kMaxRank);
  check_floating_or_complex(t);
  check(dims.size() == 2, "a matrix norm is over 2 dimensions, not {}", dims);
  const DimSet distinct(dims, t.dim());  // Refuses a repeated dimension.
}

template <class Args>
Tensor move_norm_dims_last(const Args& a) {
  return a.self.to(a.dtype.value_or(a.self.dtype())).movedim(a.dim, {-2, -1});
}

// With keepdim, puts back the two dimensions that a matrix norm reduced.
template <class Args>
Tensor restore_norm_dims(const Args& a, const Tensor& norms) {
  return a.keepdim ? norms.unsqueeze(-1).unsqueeze(-1).movedim({-2, -1}, a.dim) : norms;
}

// The condition number as norm(A) * norm(A^-1), which is infinite for a singular matrix.
template <class Order>
Tensor condition_by_inverse(const Tensor& t, const Order& order) {
  const auto [inverted, info] = linalg_inv_ex(t);
  return where(info > 0, kInfinity, linalg_matrix_norm(t, order) * linalg_matrix_norm(inverted, order));
}

Tensor tolerance_tensor(std::optional<double> number) {
  return number ? scalar_tensor(*number, DType::float64) : Tensor();
}

// Marks the singular values that exceed max(atol, rtol * the largest one). As in PyTorch, rtol defaults to
// epsilon times the longer side, or to 0 if a positive atol is given.
Tensor is_significant(const Tensor& s, const Tensor& matrices, const Tensor& atol, const Tensor& rtol) {
  const Tensor absolute = atol.defined() ? atol : tolerance_tensor(0);
  const Tensor default_rtol =
      tolerance_tensor(epsilon_of(s.dtype())) * max_size(size_of(matrices, -2), size_of(matrices, -1));
  const Tensor relative = rtol.defined() ? rtol : where(absolute > 0, 0, default_rtol);
  // The padding gives an empty matrix a largest value of 0.
  const Tensor largest = amax(constant_pad_nd(s, {0, 1}), {-1}, true);
  return s > maximum(absolute.unsqueeze(-1), relative.unsqueeze(-1) * largest);
}

// The scaling and squaring method. Each matrix is halved until its norm is at most 1, where the Taylor series
// to degree 19 is exact in float64. The result is then squared once for each halving.
Tensor matrix_exponential(const Tensor& t) {
  const Tensor norms = linalg_matrix_norm(t, 1, {-2, -1}, true);
  const Tensor halvings = clamp_min(ceil(log2(nan_to_num(norms, 0, 0))), 0);
  TensorList powers{identity_for(t), t * exp2(-halvings)};
  while (powers.size() < 5) powers.push_back(matmul(powers.back(), powers[1]));
  // Horner's rule in the fourth power needs only four more matmuls.
  Tensor total = zeros_like(t);
  for (int degree = 19; degree >= 0; --degree) {
    if (degree % 4 == 3 && degree < 19) total = matmul(total, powers[4]);
    total = add(total, powers[degree % 4], 1 / std::tgamma(degree + 1));
  }
  const auto max_halvings = max(halvings).item().to<int64_t>();
  for (int64_t i = 0; i < max_halvings; ++i) total = where(halvings > i, matmul(total, total), total);
  return total;
}

}  // namespace

TAPER_OP(linalg_matrix_norm,
         "aten::linalg_matrix_norm(Tensor self, Scalar ord, int[] dim=[-2, -1], bool keepdim=False, *, "
         "ScalarType? dtype=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_norm_dims(a.self, a.dim);
        const auto order = a.ord.to<double>();
        const double magnitude = std::abs(order);
        check(magnitude == 1 || magnitude == 2 || magnitude == kInfinity,
              "a matrix norm's order must be 1, 2, inf or their negatives, not {}", a.ord);
        const Tensor x = move_norm_dims_last(a);
        // Each of these norms is the largest or smallest of: the singular values (2), the absolute column
        // sums (1), or the absolute row sums (inf).
        const Tensor values =
            magnitude == 2 ? linalg_svdvals(x) : linalg_vector_norm(x, 1, {magnitude == 1 ? -2 : -1});
        if (order < 0) return restore_norm_dims(a, amin(values, {-1}));
        // An empty matrix has the norm 0, so an empty list is padded with one zero.
        const Size padding = 1 - min_size(size_of(values, -1), 1);
        return restore_norm_dims(a, amax(constant_pad_nd(values, {0, padding}), {-1}));
      },
};

TAPER_OP(linalg_matrix_norm_str_ord,
         "aten::linalg_matrix_norm.str_ord(Tensor self, str ord=\"fro\", int[] dim=[-2, -1], bool "
         "keepdim=False, *, ScalarType? dtype=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_norm_dims(a.self, a.dim);
        check(a.ord == "fro" || a.ord == "nuc", "a matrix norm must be 'fro' or 'nuc', not '{}'", a.ord);
        return a.ord == "fro" ? linalg_vector_norm(a.self, 2, a.dim, a.keepdim, a.dtype)
                              : restore_norm_dims(a, sum(linalg_svdvals(move_norm_dims_last(a)), {-1}));
      },
};

TAPER_OP(linalg_norm,
         "aten::linalg_norm(Tensor self, Scalar? ord=None, int[1]? dim=None, bool keepdim=False, *, "
         "ScalarType? dtype=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        const int64_t count = a.dim ? a.dim->size() : a.self.dim();
        check(count == 1 || count == 2 || (!a.dim && !a.ord), "a norm is over 1 or 2 dimensions, not {}",
              count);
        return a.ord && count == 2
                   ? linalg_matrix_norm(a.self, *a.ord, a.dim.value_or(Shape{0, 1}), a.keepdim, a.dtype)
                   : linalg_vector_norm(a.self, a.ord.value_or(2), a.dim, a.keepdim, a.dtype);
      },
};

TAPER_OP(linalg_norm_ord_str,
         "aten::linalg_norm.ord_str(Tensor self, str ord, int[1]? dim=None, bool keepdim=False, *, "
         "ScalarType? dtype=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        if (!a.dim) check_rank(a.self, 2, 2);
        return linalg_matrix_norm(a.self, a.ord, a.dim.value_or(Shape{0, 1}), a.keepdim, a.dtype);
      },
};

TAPER_OP(nuclear_norm, "aten::nuclear_norm(Tensor self, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return linalg_norm(a.self, "nuc", kNone, a.keepdim); }};
TAPER_OP(nuclear_norm_dim, "aten::nuclear_norm.dim(Tensor self, int[2] dim, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return linalg_matrix_norm(a.self, "nuc", a.dim, a.keepdim); }};

TAPER_OP(linalg_cond, "aten::linalg_cond(Tensor self, Scalar? p=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const Scalar order = a.p.value_or(2);
        if (std::abs(order.to<double>()) != 2) return condition_by_inverse(a.self, order);
        const Tensor s = linalg_svdvals(a.self);
        if (size_of(s, -1) == 0) return sum(s, {-1});
        return order.to<double>() > 0 ? s.select(-1, 0) / s.select(-1, -1)
                                      : s.select(-1, -1) / s.select(-1, 0);
      },
};

TAPER_OP(linalg_cond_p_str, "aten::linalg_cond.p_str(Tensor self, str p) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return condition_by_inverse(a.self, a.p); },
};

TAPER_OP(linalg_matrix_rank_atol_rtol_tensor,
         "aten::linalg_matrix_rank.atol_rtol_tensor(Tensor input, *, Tensor? atol=None, Tensor? rtol=None, "
         "bool hermitian=False) -> Tensor"){
  .tags = Tag::autocast_float | Tag::no_gradient,
  .ref =
      [](const Args& a) {
        const Tensor s = a.hermitian ? abs(linalg_eigvalsh(a.input)) : linalg_svdvals(a.input);
        return sum(is_significant(s, a.input, a.atol, a.rtol), {-1});
      },
};

TAPER_OP(linalg_matrix_rank_atol_rtol_float,
         "aten::linalg_matrix_rank.atol_rtol_float(Tensor self, *, float? atol=None, float? rtol=None, bool "
         "hermitian=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        return linalg_matrix_rank(a.self, tolerance_tensor(a.atol), tolerance_tensor(a.rtol), a.hermitian);
      },
};
TAPER_OP(linalg_matrix_rank,
         "aten::linalg_matrix_rank(Tensor self, float tol, bool hermitian=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        return linalg_matrix_rank(a.self, tolerance_tensor(a.tol), tolerance_tensor(0), a.hermitian);
      },
};
TAPER_OP(linalg_matrix_rank_tol_tensor,
         "aten::linalg_matrix_rank.tol_tensor(Tensor input, Tensor tol, bool hermitian=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return linalg_matrix_rank(a.input, a.tol, tolerance_tensor(0), a.hermitian); },
};

TAPER_OP(linalg_pinv_atol_rtol_tensor,
         "aten::linalg_pinv.atol_rtol_tensor(Tensor self, *, Tensor? atol=None, Tensor? rtol=None, bool "
         "hermitian=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto inverted = [&](const Tensor& left, const Tensor& s, const Tensor& right) {
          const Tensor reciprocals = where(is_significant(abs(s), a.self, a.atol, a.rtol), reciprocal(s), 0);
          return matmul(right * reciprocals.unsqueeze(-2), mH(left));
        };
        if (a.hermitian) {
          const auto [s, v] = linalg_eigh(a.self);
          return inverted(v, s, v);
        }
        const auto [u, s, vh] = linalg_svd(a.self, false);
        return inverted(u, s, mH(vh));
      },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            // The last term is the gradient of an ordinary inverse. The others vanish if the matrix is
            // invertible.
            const Tensor& p = b.result;
            const Tensor tall = matmul(mH(b.grad), matmul(p, mH(p)));
            const Tensor wide = matmul(mH(p), matmul(p, mH(b.grad)));
            return tall - matmul(a.self, matmul(p, tall)) + wide - matmul(matmul(wide, p), a.self) -
                   matmul(mH(p), matmul(b.grad, mH(p)));
          }},
};

TAPER_OP(linalg_pinv_atol_rtol_float,
         "aten::linalg_pinv.atol_rtol_float(Tensor self, *, float? atol=None, float? rtol=None, bool "
         "hermitian=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        return linalg_pinv(a.self, tolerance_tensor(a.atol), tolerance_tensor(a.rtol), a.hermitian);
      },
};
TAPER_OP(linalg_pinv, "aten::linalg_pinv(Tensor self, float rcond, bool hermitian=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        return linalg_pinv(a.self, tolerance_tensor(0), tolerance_tensor(a.rcond), a.hermitian);
      },
};
TAPER_OP(linalg_pinv_rcond_tensor,
         "aten::linalg_pinv.rcond_tensor(Tensor self, Tensor rcond, bool hermitian=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return linalg_pinv(a.self, tolerance_tensor(0), a.rcond, a.hermitian); },
};
TAPER_OP(pinverse, "aten::pinverse(Tensor self, float rcond=1.0000000000000001e-15) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return linalg_pinv(a.self, tolerance_tensor(0), tolerance_tensor(a.rcond)); },
};

// Every driver gives the solution of minimum norm, through the pseudo-inverse. The drivers differ only in
// which of the other results they fill, as they do in PyTorch.
TAPER_OP(linalg_lstsq,
         "aten::linalg_lstsq(Tensor self, Tensor b, float? rcond=None, *, str? driver=None) -> (Tensor "
         "solution, Tensor residuals, Tensor rank, Tensor singular_values)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const std::string_view driver = a.driver.value_or("gelsy");
        check(driver == "gels" || driver == "gelsy" || driver == "gelsd" || driver == "gelss",
              "the driver must be 'gels', 'gelsy', 'gelsd' or 'gelss', not '{}'", driver);
        check_lapack_matrices(a.self);
        check_rank(a.b, a.self.dim() - 1, a.self.dim(), "the right-hand side");
        const bool vectors = is_vector_rhs(a.self, a.b);
        const Tensor b = vectors ? a.b.unsqueeze(-1) : a.b;
        // "gels" assumes full rank, and a negative rcond means machine precision.
        std::optional<double> rcond = a.rcond;
        if (rcond.value_or(0) < 0) rcond = epsilon_of(b.dtype()) / 2;
        if (driver == "gels") rcond = 0;
        const Tensor cutoff = tolerance_tensor(rcond);
        const Tensor x = matmul(linalg_pinv(a.self, Tensor(), cutoff), b);
        const Tensor s = linalg_svdvals(a.self.detach()).expand(batch_sizes(x) + SizeList{-1}).clone();
        const Tensor rank = sum(is_significant(s, a.self, Tensor(), cutoff), {-1});
        const bool has_residuals = driver != "gelsy" && is_wide(a.self.mT()) &&
                                   (driver == "gels" || is_nonzero(all(rank == size_of(a.self, -1))));
        return std::array{vectors ? x.squeeze(-1) : x,
                          has_residuals ? sum(square(abs(matmul(a.self, x) - b)), {-2}) : s.new_zeros({0}),
                          driver == "gels" ? rank.new_zeros({0}) : rank,
                          driver == "gelsd" || driver == "gelss" ? s : s.new_zeros({0})};
      },
};

TAPER_OP(linalg_matrix_power, "aten::linalg_matrix_power(Tensor self, int n) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.self.dim() >= 2 && a.self.size(-1) == a.self.size(-2),
              "expected square matrices, but the shape is {}", a.self.shape());
        if (a.n == 0) return copy(a.self, identity_for(a.self));
        Tensor power = a.n < 0 ? linalg_inv(a.self) : a.self.clone();
        // Exponentiation by squaring.
        Tensor result;
        int64_t rest = a.n;
        while (true) {
          if (rest % 2 != 0) result = result.defined() ? matmul(result, power) : power;
          rest /= 2;
          if (rest == 0) return result;
          power = matmul(power, power);
        }
      },
};

TAPER_OP(matrix_power, "aten::matrix_power(Tensor self, int n) -> Tensor"){
  .ref = [](const Args& a) { return linalg_matrix_power(a.self, a.n); }};

TAPER_OP(linalg_matrix_exp, "aten::linalg_matrix_exp(Tensor self) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_square(a.self);
        return Spec{a.self.shape(), a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        copy_into(c, out, matrix_exponential(a.self.to(widest_type(out.dtype()))));
      },
  // The gradient is the upper right block of the exponential of [[A^H, grad], [0, A^H]].
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) {
            const Tensor adjoint = mH(a.self);
            const Size n = size_of(adjoint, -1);
            const Tensor top = cat({adjoint, b.grad}, -1);
            const Tensor bottom = cat({zeros_like(adjoint), adjoint}, -1);
            return linalg_matrix_exp(cat({top, bottom}, -2)).slice(-2, 0, n).slice(-1, n);
          }},
};

TAPER_OP(matrix_exp, "aten::matrix_exp(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return linalg_matrix_exp(a.self); }};

}  // namespace taper::detail
