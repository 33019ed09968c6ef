// Special functions, and others such as gcd and hypot whose kernels compute one element at a time.
#include "backends/cpu/kernels/pointwise/special.h"

#include <numbers>

#include "ops/support/define.h"

namespace taper::detail {
namespace {

constexpr double kSqrtTwoPi = std::numbers::sqrt2 / std::numbers::inv_sqrtpi;

Map unary_special(Special function, const Tensor& x) {
  return {PointwiseOp::special, Promotion::to_float, {&x}, static_cast<int>(function)};
}

Map binary_special(Special function, const Tensor& a, const Tensor& b,
                   Promotion promotion = Promotion::to_float) {
  return {PointwiseOp::special_of_two, promotion, {&a, &b}, static_cast<int>(function)};
}

// Returns i1 / x, with its limit of 1/2 at x = 0.
Tensor i1_over_x(const Tensor& i1, const Tensor& x) {
  return where(x == 0, 0.5, i1 / masked_fill(x, x == 0, 1));
}

// The density of the gamma distribution, which is the derivative of igamma(shape, x) with respect to x.
Tensor gamma_density(const Tensor& shape, const Tensor& x) {
  return exp((shape - 1) * log(x) - x - lgamma(shape));
}

// As in PyTorch, igamma, igammac and zeta can be differentiated only with respect to their second argument.
std::array<Tensor, 2> grad_of_second_only(bool needs_first, const Tensor& grad) {
  check(!needs_first, "there is no gradient for the first argument");
  return {Tensor(), grad};
}

}  // namespace

TAPER_OP(lgamma, "aten::lgamma(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return unary_special(Special::lgamma, a.self); },
  .vjp = {Arg::self, Arg::self, [](const Args& a, const Back& b) { return b.grad * digamma(a.self); }},
};

TAPER_OP(erfinv, "aten::erfinv(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return unary_special(Special::erfinv, a.self); },
  .vjp = {Arg::self, kResult,
          [](const Args&, const Back& b) {
            return b.grad * exp(square(b.result)) / (2 * std::numbers::inv_sqrtpi);
          }},
};

TAPER_OP(special_erfcx, "aten::special_erfcx(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return unary_special(Special::erfcx, a.self); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            return b.grad * (a.self * b.result - std::numbers::inv_sqrtpi) * 2;
          }},
};

TAPER_OP(special_ndtri, "aten::special_ndtri(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return unary_special(Special::ndtri, a.self); },
  .vjp = {Arg::self, kResult,
          [](const Args&, const Back& b) { return b.grad * exp(square(b.result) / 2) * kSqrtTwoPi; }},
};

TAPER_OP(i0, "aten::i0(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return unary_special(Special::i0, a.self); },
  .vjp = {Arg::self, Arg::self, [](const Args& a, const Back& b) { return b.grad * special_i1(a.self); }},
};

TAPER_OP(special_i0e, "aten::special_i0e(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return unary_special(Special::i0e, a.self); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            return b.grad * (special_i1e(a.self) - sign(a.self) * b.result);
          }},
};

TAPER_OP(special_i1, "aten::special_i1(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return unary_special(Special::i1, a.self); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) { return b.grad * (i0(a.self) - i1_over_x(b.result, a.self)); }},
};

TAPER_OP(special_i1e, "aten::special_i1e(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return unary_special(Special::i1e, a.self); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            return b.grad * (special_i0e(a.self) - sign(a.self) * b.result - i1_over_x(b.result, a.self));
          }},
};

// As in PyTorch, the Airy and Bessel functions that follow have no gradient.
TAPER_OP(special_airy_ai, "aten::special_airy_ai(Tensor x) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return unary_special(Special::airy_ai, a.x); },
};

TAPER_OP(special_bessel_j0, "aten::special_bessel_j0(Tensor self) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return unary_special(Special::j0, a.self); },
};

TAPER_OP(special_bessel_j1, "aten::special_bessel_j1(Tensor self) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return unary_special(Special::j1, a.self); },
};

TAPER_OP(special_bessel_y0, "aten::special_bessel_y0(Tensor self) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return unary_special(Special::y0, a.self); },
};

TAPER_OP(special_bessel_y1, "aten::special_bessel_y1(Tensor self) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return unary_special(Special::y1, a.self); },
};

TAPER_OP(special_modified_bessel_i0, "aten::special_modified_bessel_i0(Tensor self) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return unary_special(Special::i0, a.self); },
};

TAPER_OP(special_modified_bessel_i1, "aten::special_modified_bessel_i1(Tensor self) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return unary_special(Special::i1, a.self); },
};

TAPER_OP(special_modified_bessel_k0, "aten::special_modified_bessel_k0(Tensor self) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return unary_special(Special::k0, a.self); },
};

TAPER_OP(special_modified_bessel_k1, "aten::special_modified_bessel_k1(Tensor self) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return unary_special(Special::k1, a.self); },
};

TAPER_OP(special_scaled_modified_bessel_k0, "aten::special_scaled_modified_bessel_k0(Tensor x) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return unary_special(Special::k0e, a.x); },
};

TAPER_OP(special_scaled_modified_bessel_k1, "aten::special_scaled_modified_bessel_k1(Tensor x) -> Tensor"){
  .tags = Tag::no_gradient,
  .map = [](const Args& a) { return unary_special(Special::k1e, a.x); },
};

TAPER_OP(special_spherical_bessel_j0, "aten::special_spherical_bessel_j0(Tensor x) -> Tensor"){
  .tags = Tag::widen_half | Tag::no_gradient,
  .ref = [](const Args& a) { return where(isinf(a.x), 0, where(a.x == 0, 1, sin(a.x) / a.x)); },
};

// One of the two results of frexp, in the input's dtype. A pointwise kernel can give only one result.
TAPER_OP(part_of_float, "taper::part_of_float(Tensor self, bool exponent) -> Tensor"){
  .tags = Tag::no_gradient,
  .map =
      [](const Args& a) { return unary_special(a.exponent ? Special::exponent : Special::mantissa, a.self); },
};

TAPER_OP(frexp_Tensor, "aten::frexp.Tensor(Tensor self) -> (Tensor mantissa, Tensor exponent)"){
  .ref =
      [](const Args& a) {
        check_floating(a.self);
        return std::array{part_of_float(a.self, false), part_of_float(a.self, true).to(DType::int32)};
      },
  .vjp = {Arg::self, kOtherResults, [](const Args&, const Back& b) { return ldexp(b.grad, -b.results[1]); }},
};

TAPER_OP(ldexp_Tensor, "aten::ldexp.Tensor(Tensor self, Tensor other) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const DType dtype = float_type(result_type(a.self, a.other));
        if (!is_integral(a.other.dtype())) return a.self * exp2(a.other.to(dtype));
        // Scale in two steps, because the power of 2 may overflow even when the result does not.
        const Tensor half = trunc(a.other.to(real_type(dtype)) / 2);
        return a.self * exp2(half) * exp2(a.other.to(half.dtype()) - half);
      },
};

// The polygamma function with its order as a tensor, which is how a pointwise kernel takes an operand.
TAPER_OP(gamma_derivative, "taper::gamma_derivative(Tensor self, Tensor order) -> Tensor"){
  .map = [](const Args& a) { return binary_special(Special::polygamma, a.self, a.order); },
  .vjp = {Arg::self, Arg::self | Arg::order,
          [](const Args& a, const Back& b) { return b.grad * gamma_derivative(a.self, a.order + 1); }},
};

// This in-place variant needs a block, because its arguments are not in the order of polygamma's.
TAPER_OP(polygamma_, "aten::polygamma_(Tensor(a!) self, int n) -> Tensor(a!)"){
  .ref =
      [](const Args& a) {
        check_floating(a.self);
        return a.self.copy_(polygamma(a.n, a.self.clone()));
      },
};

TAPER_OP(polygamma, "aten::polygamma(int n, Tensor self) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.n >= 0, "the order is negative: {}", a.n);
        return gamma_derivative(a.self, wrap(a.n));
      },
};

TAPER_OP(digamma, "aten::digamma(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return polygamma(0, a.self); }};

TAPER_OP(mvlgamma, "aten::mvlgamma(Tensor self, int p) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check(a.p >= 1 && a.self.dtype() != DType::bool_, "expected numbers and a positive p, not {} and {}",
              a.self.dtype(), a.p);
        const Tensor x = a.self.to(float_type(a.self.dtype()));
        const auto p = static_cast<double>(a.p);
        return sum(lgamma(x.unsqueeze(-1) - arange(a.p, x.dtype()) / 2), {-1}) +
               p * (p - 1) / 4 * std::log(std::numbers::pi);
      },
};

TAPER_OP(igamma, "aten::igamma(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return binary_special(Special::igamma, a.self, a.other, Promotion::floats); },
  .vjp = {Arg::self | Arg::other, Arg::self | Arg::other,
          [](const Args& a, const Back& b) {
            return grad_of_second_only(b.needs(Arg::self), b.grad * gamma_density(a.self, a.other));
          }},
};

TAPER_OP(igammac, "aten::igammac(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return binary_special(Special::igammac, a.self, a.other, Promotion::floats); },
  .vjp = {Arg::self | Arg::other, Arg::self | Arg::other,
          [](const Args& a, const Back& b) {
            return grad_of_second_only(b.needs(Arg::self), -b.grad * gamma_density(a.self, a.other));
          }},
};

TAPER_OP(special_zeta, "aten::special_zeta(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return binary_special(Special::zeta, a.self, a.other); },
  .vjp = {Arg::self | Arg::other, Arg::self | Arg::other,
          [](const Args& a, const Back& b) {
            return grad_of_second_only(b.needs(Arg::self),
                                       -b.grad * a.self * special_zeta(a.self + 1, a.other));
          }},
};

TAPER_OP(special_beta, "taper::special_beta(Tensor a, Tensor b) -> Tensor"){
  .map = [](const Args& a) { return binary_special(Special::beta, a.a, a.b); },
  .vjp = {Arg::a | Arg::b, Arg::a | Arg::b | kResult,
          [](const Args& a, const Back& b) {
            const auto grad_for = [&](const Tensor& t) {
              return b.grad * b.result * (digamma(t.to(b.grad.dtype())) - digamma(a.a + a.b));
            };
            return std::array{grad_for(a.a), grad_for(a.b)};
          }},
};

TAPER_OP(hypot, "aten::hypot(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return binary_special(Special::hypot, a.self, a.other, Promotion::floats); },
  .vjp = {{Arg::self, Arg::self | kResult,
           [](const Args& a, const Back& b) { return b.grad * a.self / b.result; }},
          {Arg::other, Arg::other | kResult,
           [](const Args& a, const Back& b) { return b.grad * a.other / b.result; }}},
};

TAPER_OP(gcd, "aten::gcd(Tensor self, Tensor other) -> Tensor"){
  .map =
      [](const Args& a) {
        check(result_type(a.self, a.other) != DType::bool_, "bool tensors are not supported");
        return Map{PointwiseOp::special_of_two, Promotion::integers, {&a.self, &a.other}};
      },
};

TAPER_OP(lcm, "aten::lcm(Tensor self, Tensor other) -> Tensor"){
  .ref =
      [](const Args& a) {
        const Tensor divisor = gcd(a.self, a.other);
        return abs(div(a.self, masked_fill(divisor, divisor == 0, 1), "trunc") * a.other);
      },
};

// Floats of one sign are ordered as their bit patterns are, so adding 1 to the bits steps away from zero.
TAPER_OP(nextafter, "aten::nextafter(Tensor self, Tensor other) -> Tensor"){
  .ref =
      [](const Args& a) {
        const DType dtype = result_type(a.self, a.other);
        const Tensor x = a.self.to(dtype);
        const Tensor y = a.other.to(dtype);
        check_floating(x);
        DType integer = DType::int64;
        if (itemsize(dtype) == 4) integer = DType::int32;
        if (itemsize(dtype) == 2) integer = DType::int16;
        const Tensor bits = x.view(integer);
        const Tensor away_from_zero = (x < y) == (x > 0);
        const Tensor neighbor = where(away_from_zero, bits + 1, bits - 1).view(dtype);
        const Tensor smallest_subnormal = ones_like(bits).view(dtype);
        const Tensor next = where(x == 0, copysign(smallest_subnormal, y), neighbor);
        return where(isnan(x) | isnan(y), x + y, where(x == y, y, next));
      },
  .vjp = {{Arg::self, Arg::self | Arg::other,
           [](const Args& a, const Back& b) { return sum_to(where(a.self != a.other, b.grad, 0), a.self); }},
          {Arg::other, kNothing,
           [](const Args& a, const Back& b) { return sum_to(zeros_like(b.grad), a.other); }}},
};

TAPER_OP(special_ndtr, "aten::special_ndtr(Tensor self) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return erfc(a.self * -(1 / std::numbers::sqrt2)) / 2; },
};

TAPER_OP(special_log_ndtr, "aten::special_log_ndtr(Tensor self) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor t = a.self / std::numbers::sqrt2;
        // In the left tail erfc underflows, so use erfcx(t) = exp(t^2) * erfc(t) there.
        return where(a.self < -1, log(special_erfcx(-t) / 2) - square(t), log1p(erfc(t) / -2));
      },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            return b.grad * exp(square(a.self) / -2 - b.result) / kSqrtTwoPi;
          }},
};

TAPER_OP(special_entr, "aten::special_entr(Tensor self) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return where(a.self < 0, -kInfinity, -xlogy(a.self, a.self)); },
  .vjp = {Arg::self, Arg::self, [](const Args& a, const Back& b) { return -b.grad * (log(a.self) + 1); }},
};

TAPER_OP(special_xlog1py, "aten::special_xlog1py(Tensor self, Tensor other) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor y = a.other.to(float_type(result_type(a.self, a.other)));
        return where((a.self == 0) & ~isnan(y), 0, a.self * log1p(y));
      },
  .vjp = {{Arg::self, Arg::self | Arg::other,
           [](const Args& a, const Back& b) {
             // The result is defined as 0 where x is 0. Taking log1p(0) there keeps the gradient finite.
             const Tensor y = where((a.self == 0) & (a.other <= -1), 0, a.other.to(b.grad.dtype()));
             return sum_to(b.grad * log1p(y), a.self);
           }},
          {Arg::other, Arg::self | Arg::other,
           [](const Args& a, const Back& b) { return sum_to(b.grad * a.self / (a.other + 1), a.other); }}},
};

TAPER_OP(special_xlog1py_self_scalar,
         "aten::special_xlog1py.self_scalar(Scalar self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return special_xlog1py(wrap(a.self), a.other); }};
TAPER_OP(special_xlog1py_other_scalar,
         "aten::special_xlog1py.other_scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return special_xlog1py(a.self, wrap(a.other)); },
};
TAPER_OP(special_zeta_self_scalar, "aten::special_zeta.self_scalar(Scalar self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return special_zeta(wrap(a.self), a.other); }};
TAPER_OP(special_zeta_other_scalar, "aten::special_zeta.other_scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return special_zeta(a.self, wrap(a.other)); }};

}  // namespace taper::detail
