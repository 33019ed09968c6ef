// Orthogonal polynomials. As in PyTorch, they have no gradient.
#include "backends/cpu/kernels/pointwise/special.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

Map polynomial(Special family, const Tensor& x, const Tensor& degree) {
  return {PointwiseOp::special_of_two, Promotion::to_float, {&x, &degree}, static_cast<int>(family)};
}

// Maps [0, 1], where the shifted Chebyshev polynomials are defined, onto [-1, 1].
Tensor shift_argument(const Tensor& x, const Tensor& degree) {
  return x.to(float_type(result_type(x, degree))) * 2 - 1;
}

}  // namespace

TAPER_OP(special_chebyshev_polynomial_t,
         "aten::special_chebyshev_polynomial_t(Tensor x, Tensor n) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return polynomial(Special::chebyshev_t, a.x, a.n); },
};

TAPER_OP(special_chebyshev_polynomial_t_n_scalar,
         "aten::special_chebyshev_polynomial_t.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_chebyshev_polynomial_t(a.x, wrap(a.n)); }};

TAPER_OP(special_chebyshev_polynomial_u,
         "aten::special_chebyshev_polynomial_u(Tensor x, Tensor n) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return polynomial(Special::chebyshev_u, a.x, a.n); },
};

TAPER_OP(special_chebyshev_polynomial_u_n_scalar,
         "aten::special_chebyshev_polynomial_u.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_chebyshev_polynomial_u(a.x, wrap(a.n)); }};

TAPER_OP(special_chebyshev_polynomial_v,
         "aten::special_chebyshev_polynomial_v(Tensor x, Tensor n) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return polynomial(Special::chebyshev_v, a.x, a.n); },
};

TAPER_OP(special_chebyshev_polynomial_v_n_scalar,
         "aten::special_chebyshev_polynomial_v.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_chebyshev_polynomial_v(a.x, wrap(a.n)); }};

TAPER_OP(special_chebyshev_polynomial_w,
         "aten::special_chebyshev_polynomial_w(Tensor x, Tensor n) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return polynomial(Special::chebyshev_w, a.x, a.n); },
};

TAPER_OP(special_chebyshev_polynomial_w_n_scalar,
         "aten::special_chebyshev_polynomial_w.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_chebyshev_polynomial_w(a.x, wrap(a.n)); }};

TAPER_OP(special_hermite_polynomial_h, "aten::special_hermite_polynomial_h(Tensor x, Tensor n) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return polynomial(Special::hermite_h, a.x, a.n); },
};

TAPER_OP(special_hermite_polynomial_h_n_scalar,
         "aten::special_hermite_polynomial_h.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_hermite_polynomial_h(a.x, wrap(a.n)); }};

TAPER_OP(special_hermite_polynomial_he, "aten::special_hermite_polynomial_he(Tensor x, Tensor n) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return polynomial(Special::hermite_he, a.x, a.n); },
};

TAPER_OP(special_hermite_polynomial_he_n_scalar,
         "aten::special_hermite_polynomial_he.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_hermite_polynomial_he(a.x, wrap(a.n)); }};

TAPER_OP(special_laguerre_polynomial_l, "aten::special_laguerre_polynomial_l(Tensor x, Tensor n) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return polynomial(Special::laguerre, a.x, a.n); },
};

TAPER_OP(special_laguerre_polynomial_l_n_scalar,
         "aten::special_laguerre_polynomial_l.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_laguerre_polynomial_l(a.x, wrap(a.n)); }};

TAPER_OP(special_legendre_polynomial_p, "aten::special_legendre_polynomial_p(Tensor x, Tensor n) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return polynomial(Special::legendre, a.x, a.n); },
};

TAPER_OP(special_legendre_polynomial_p_n_scalar,
         "aten::special_legendre_polynomial_p.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_legendre_polynomial_p(a.x, wrap(a.n)); }};

TAPER_OP(special_shifted_chebyshev_polynomial_t,
         "aten::special_shifted_chebyshev_polynomial_t(Tensor x, Tensor n) -> Tensor"){
  .ref = [](const Args& a) { return special_chebyshev_polynomial_t(shift_argument(a.x, a.n), a.n); }};
TAPER_OP(special_shifted_chebyshev_polynomial_t_n_scalar,
         "aten::special_shifted_chebyshev_polynomial_t.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_shifted_chebyshev_polynomial_t(a.x, wrap(a.n)); }};
TAPER_OP(special_shifted_chebyshev_polynomial_u,
         "aten::special_shifted_chebyshev_polynomial_u(Tensor x, Tensor n) -> Tensor"){
  .ref = [](const Args& a) { return special_chebyshev_polynomial_u(shift_argument(a.x, a.n), a.n); }};
TAPER_OP(special_shifted_chebyshev_polynomial_u_n_scalar,
         "aten::special_shifted_chebyshev_polynomial_u.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_shifted_chebyshev_polynomial_u(a.x, wrap(a.n)); }};
TAPER_OP(special_shifted_chebyshev_polynomial_v,
         "aten::special_shifted_chebyshev_polynomial_v(Tensor x, Tensor n) -> Tensor"){
  .ref = [](const Args& a) { return special_chebyshev_polynomial_v(shift_argument(a.x, a.n), a.n); }};
TAPER_OP(special_shifted_chebyshev_polynomial_v_n_scalar,
         "aten::special_shifted_chebyshev_polynomial_v.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_shifted_chebyshev_polynomial_v(a.x, wrap(a.n)); }};
TAPER_OP(special_shifted_chebyshev_polynomial_w,
         "aten::special_shifted_chebyshev_polynomial_w(Tensor x, Tensor n) -> Tensor"){
  .ref = [](const Args& a) { return special_chebyshev_polynomial_w(shift_argument(a.x, a.n), a.n); }};
TAPER_OP(special_shifted_chebyshev_polynomial_w_n_scalar,
         "aten::special_shifted_chebyshev_polynomial_w.n_scalar(Tensor x, Scalar n) -> Tensor"){
  .ref = [](const Args& a) { return special_shifted_chebyshev_polynomial_w(a.x, wrap(a.n)); }};

}  // namespace taper::detail
