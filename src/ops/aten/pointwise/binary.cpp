// Pointwise arithmetic on two or three tensors.
#include <numbers>

#include "ops/support/define.h"

namespace taper::detail {
namespace {

Map add_map(const Tensor& a, const Tensor& b, const Scalar& alpha) {
  check(!alpha.is_floating_point() || !is_integral(result_type(a, b)),
        "alpha is the float {}, but the tensors hold integers", alpha);
  return {PointwiseOp::add, Promotion::common, {&a, &b}, alpha};
}

// The gradient of maximum or minimum for one operand: none where it loses, and half where the two are equal.
Tensor extremum_grad(const Tensor& grad, const Tensor& loses, const Tensor& ties) {
  return masked_fill(where(ties, grad / 2, grad), loses, 0);
}

// Returns t / (x^2 + y^2), for the gradient of atan2. At the origin it divides by 1, so the gradient is 0.
Tensor divide_by_squared_radius(const Tensor& t, const Tensor& y, const Tensor& x) {
  const Tensor squared_radius = square(y) + square(x);
  return t / masked_fill(squared_radius, squared_radius == 0, 1);
}

// Whether a Python number meets a 16-bit tensor. Most arithmetic keeps the number's full precision. But a
// tiny change in an operand can change a remainder by the whole divisor, so remainders round it first, as in
// PyTorch.
bool has_number_to_round(const Tensor& a, const Tensor& b) {
  return (is_wrapped(a) && is_half(b.dtype())) || (is_wrapped(b) && is_half(a.dtype()));
}

template <class Args>
std::array<Tensor, 2> in_common_type(const Args& a) {
  const DType common = result_type(a.self, a.other);
  return {a.self.to(common), a.other.to(common)};
}

}  // namespace

TAPER_OP(add_Tensor, "aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"){
  .map = [](const Args& a) { return add_map(a.self, a.other, a.alpha); },
  .vjp = {{Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
          {Arg::other, kNothing,
           [](const Args& a, const Back& b) { return scale_by(b.grad, conjugate(a.alpha)); }}},
};

TAPER_OP(sub_Tensor, "aten::sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"){
  .map =
      [](const Args& a) {
        check(a.self.dtype() != DType::bool_ && a.other.dtype() != DType::bool_,
              "bools cannot be subtracted. Use logical_xor or logical_not");
        return add_map(a.self, a.other, apply(Arithmetic::neg, a.alpha));
      },
  .vjp = {{Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
          {Arg::other, kNothing,
           [](const Args& a, const Back& b) { return -scale_by(b.grad, conjugate(a.alpha)); }}},
};

TAPER_OP(mul_Tensor, "aten::mul.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::mul, Promotion::common, {&a.self, &a.other}}; },
  .vjp = {{Arg::self, Arg::other, [](const Args& a, const Back& b) { return b.grad * conjugate(a.other); }},
          {Arg::other, Arg::self, [](const Args& a, const Back& b) { return b.grad * conjugate(a.self); }}},
};
TAPER_OP(div_Tensor, "aten::div.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::div, Promotion::to_float, {&a.self, &a.other}}; },
  .vjp = {{Arg::self, Arg::other, [](const Args& a, const Back& b) { return b.grad / conjugate(a.other); }},
          {Arg::other, Arg::self | Arg::other,
           [](const Args& a, const Back& b) { return -b.grad * conjugate(a.self / a.other / a.other); }}},
};
TAPER_OP(fmod_Tensor, "aten::fmod.Tensor(Tensor self, Tensor other) -> Tensor"){
  .accepts = [](const Args& a) { return !has_number_to_round(a.self, a.other); },
  .map = [](const Args& a) { return Map{PointwiseOp::fmod, Promotion::common, {&a.self, &a.other}}; },
  .ref =
      [](const Args& a) {
        const auto [dividend, divisor] = in_common_type(a);
        return fmod(dividend, divisor);
      },
  .vjp = {{Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
          {Arg::other, Arg::self | Arg::other,
           [](const Args& a, const Back& b) { return -b.grad * div(a.self, a.other, "trunc"); }}},
};
TAPER_OP(remainder_Tensor, "aten::remainder.Tensor(Tensor self, Tensor other) -> Tensor"){
  .accepts = [](const Args& a) { return !has_number_to_round(a.self, a.other); },
  .map = [](const Args& a) { return Map{PointwiseOp::remainder, Promotion::common, {&a.self, &a.other}}; },
  .ref =
      [](const Args& a) {
        const auto [dividend, divisor] = in_common_type(a);
        return remainder(dividend, divisor);
      },
  .vjp = {{Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
          {Arg::other, Arg::self | Arg::other,
           [](const Args& a, const Back& b) { return -b.grad * div(a.self, a.other, "floor"); }}},
};
TAPER_OP(pow_Tensor_Tensor, "aten::pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::pow, Promotion::common, {&a.self, &a.exponent}}; },
  .vjp = {{Arg::self, Arg::self | Arg::exponent,
           [](const Args& a, const Back& b) {
             const Tensor power = a.exponent.to(b.grad.dtype());
             return masked_fill(b.grad * conjugate(power * pow(a.self, power - 1)), power == 0, 0);
           }},
          {Arg::exponent, Arg::self | Arg::exponent | kResult,
           [](const Args& a, const Back& b) {
             const Tensor base = a.self.to(b.grad.dtype());
             // 0^y is constant for y >= 0. Taking log(1) there gives a gradient of 0 in place of NaN.
             const Tensor is_flat = (base == 0) & (real(a.exponent) >= 0);
             return b.grad * conjugate(b.result * log(masked_fill(base, is_flat, 1)));
           }}},
};
TAPER_OP(atan2, "aten::atan2(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::atan2, Promotion::to_float, {&a.self, &a.other}}; },
  .vjp = {{Arg::self, Arg::self | Arg::other,
           [](const Args& a, const Back& b) {
             return divide_by_squared_radius(b.grad * a.other, a.self, a.other);
           }},
          {Arg::other, Arg::self | Arg::other,
           [](const Args& a, const Back& b) {
             return divide_by_squared_radius(-b.grad * a.self, a.self, a.other);
           }}},
};
TAPER_OP(copysign_Tensor, "aten::copysign.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::copysign, Promotion::to_float, {&a.self, &a.other}}; },
  .vjp = {{Arg::self, Arg::self | kResult,
           [](const Args& a, const Back& b) { return b.grad * sign(a.self) * sign(b.result); }},
          {Arg::other, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }}},
};
TAPER_OP(maximum, "aten::maximum(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::maximum, Promotion::common, {&a.self, &a.other}}; },
  .vjp = {{Arg::self, Arg::self | Arg::other,
           [](const Args& a, const Back& b) {
             return extremum_grad(b.grad, a.self < a.other, a.self == a.other);
           }},
          {Arg::other, Arg::self | Arg::other,
           [](const Args& a, const Back& b) {
             return extremum_grad(b.grad, a.other < a.self, a.self == a.other);
           }}},
};
TAPER_OP(minimum, "aten::minimum(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::minimum, Promotion::common, {&a.self, &a.other}}; },
  .vjp = {{Arg::self, Arg::self | Arg::other,
           [](const Args& a, const Back& b) {
             return extremum_grad(b.grad, a.self > a.other, a.self == a.other);
           }},
          {Arg::other, Arg::self | Arg::other,
           [](const Args& a, const Back& b) {
             return extremum_grad(b.grad, a.other > a.self, a.self == a.other);
           }}},
};

TAPER_OP(addcmul, "aten::addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor"){
  .map =
      [](const Args& a) {
        const bool integral = is_integral(result_type(std::array{&a.self, &a.tensor1, &a.tensor2}));
        return Map{PointwiseOp::mul_add,
                   Promotion::common,
                   {&a.self, &a.tensor1, &a.tensor2},
                   integral ? Scalar(a.value.to<int64_t>()) : a.value};
      },
  .vjp = {{Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
          {Arg::tensor1, Arg::tensor2,
           [](const Args& a, const Back& b) {
             return scale_by(b.grad * conjugate(a.tensor2), conjugate(a.value));
           }},
          {Arg::tensor2, Arg::tensor1,
           [](const Args& a, const Back& b) {
             return scale_by(b.grad * conjugate(a.tensor1), conjugate(a.value));
           }}},
};

TAPER_OP(div_Tensor_mode,
         "aten::div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor"){
  .map =
      [](const Args& a) {
        if (!a.rounding_mode) return Map{PointwiseOp::div, Promotion::to_float, {&a.self, &a.other}};
        check(a.rounding_mode == "floor" || a.rounding_mode == "trunc",
              "rounding_mode must be None, 'trunc' or 'floor', not '{}'", *a.rounding_mode);
        return Map{a.rounding_mode == "floor" ? PointwiseOp::div_floor : PointwiseOp::div_trunc,
                   Promotion::common,
                   {&a.self, &a.other}};
      },
  .vjp = {{Arg::self, Arg::other,
           [](const Args& a, const Back& b) {
             return a.rounding_mode ? zeros_like(b.grad) : b.grad / conjugate(a.other);
           }},
          {Arg::other, Arg::self | Arg::other,
           [](const Args& a, const Back& b) {
             return a.rounding_mode ? zeros_like(b.grad) : -b.grad * conjugate(a.self / a.other / a.other);
           }}},
};

TAPER_OP(pow_Tensor_Scalar, "aten::pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor"){
  .accepts =
      [](const Args& a) {
        return is_floating_point(a.self.dtype()) &&
               (is_constant(a.exponent, 2) || is_constant(a.exponent, 3));
      },
  .map =
      [](const Args& a) {
        return Map{
          is_constant(a.exponent, 2) ? PointwiseOp::square : PointwiseOp::cube, Promotion::common, {&a.self}};
      },
  .ref =
      [](const Args& a) {
        if (is_constant(a.exponent, 1) && is_floating_point(a.self.dtype())) return a.self * 1;
        if (is_constant(a.exponent, 0.5)) return sqrt(a.self);
        if (is_constant(a.exponent, -0.5)) return rsqrt(a.self);
        const bool negative = a.exponent.is_integer() && a.exponent.example_().to<int64_t>() < 0;
        check(!negative || !is_integral(a.self.dtype()), "integers cannot be raised to the negative power {}",
              a.exponent);
        return pow(a.self, wrap(a.exponent));
      },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) {
            if (is_constant(a.exponent, 0)) return zeros_like(b.grad);
            const Tensor lower_power =
                is_constant(a.exponent, 2) ? a.self : pow(a.self, scalar_op(Arithmetic::sub, a.exponent, 1));
            return b.grad * conjugate(lower_power) * conjugate(a.exponent);
          }},
};

TAPER_OP(add_Scalar, "aten::add.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor"){
  .ref = [](const Args& a) { return add(a.self, wrap(a.other), a.alpha); }};
TAPER_OP(sub_Scalar, "aten::sub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor"){
  .ref = [](const Args& a) { return sub(a.self, wrap(a.other), a.alpha); }};
TAPER_OP(mul_Scalar, "aten::mul.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return a.self * a.other; }};
TAPER_OP(div_Scalar, "aten::div.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return a.self / a.other; }};
TAPER_OP(div_Scalar_mode,
         "aten::div.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor"){
  .ref = [](const Args& a) { return div(a.self, wrap(a.other), a.rounding_mode); }};
TAPER_OP(fmod_Scalar, "aten::fmod.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return fmod(a.self, wrap(a.other)); }};
TAPER_OP(remainder_Scalar, "aten::remainder.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return remainder(a.self, wrap(a.other)); }};
TAPER_OP(remainder_Scalar_Tensor, "aten::remainder.Scalar_Tensor(Scalar self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return remainder(wrap(a.self), a.other); }};
TAPER_OP(pow_Scalar, "aten::pow.Scalar(Scalar self, Tensor exponent) -> Tensor"){
  .ref = [](const Args& a) { return pow(wrap(a.self), a.exponent); }};
TAPER_OP(copysign_Scalar, "aten::copysign.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return copysign(a.self, wrap(a.other)); }};
TAPER_OP(rsub_Tensor, "aten::rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"){
  .ref = [](const Args& a) { return sub(a.other, a.self, a.alpha); }};
TAPER_OP(rsub_Scalar, "aten::rsub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor"){
  .ref = [](const Args& a) { return sub(wrap(a.other), a.self, a.alpha); }};
TAPER_OP(floor_divide, "aten::floor_divide(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return div(a.self, a.other, "floor"); }};
TAPER_OP(floor_divide_Scalar, "aten::floor_divide.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return div(a.self, a.other, "floor"); }};
TAPER_OP(max_other, "aten::max.other(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return maximum(a.self, a.other); }};
TAPER_OP(min_other, "aten::min.other(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return minimum(a.self, a.other); }};
TAPER_OP(fmax, "aten::fmax(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return where(isnan(a.other) | (a.self >= a.other), a.self, a.other); }};
TAPER_OP(fmin, "aten::fmin(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return where(isnan(a.other) | (a.self <= a.other), a.self, a.other); }};
TAPER_OP(addcdiv, "aten::addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return add(a.self, a.tensor1 / a.tensor2, a.value); },
};

TAPER_OP(lerp_Scalar, "aten::lerp.Scalar(Tensor self, Tensor end, Scalar weight) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return lerp(a.self, a.end, scalar_tensor(a.weight, a.self.dtype())); },
};
TAPER_OP(xlogy_Tensor, "aten::xlogy.Tensor(Tensor self, Tensor other) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor y = a.other.to(float_type(result_type(a.self, a.other)));
        return where((a.self == 0) & ~isnan(y), 0, a.self * log(y));
      },
  .vjp = {{Arg::self, Arg::self | Arg::other,
           [](const Args& a, const Back& b) {
             // The result is defined as 0 where x is 0. Taking log(1) there keeps the gradient finite.
             const Tensor y = where((a.self == 0) & (a.other <= 0), 1, a.other.to(b.grad.dtype()));
             return sum_to(b.grad * log(y), a.self);
           }},
          {Arg::other, Arg::self | Arg::other,
           [](const Args& a, const Back& b) { return sum_to(b.grad * a.self / a.other, a.other); }}},
};

// Interpolates from the nearer end, so that the weights 0 and 1 give the ends exactly.
TAPER_OP(lerp_Tensor, "aten::lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor span = a.end - a.self;
        return where(abs(a.weight) < 0.5, addcmul(a.self, a.weight, span),
                     addcmul(a.end, a.weight - 1, span));
      },
};

TAPER_OP(logaddexp, "aten::logaddexp(Tensor self, Tensor other) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor x = a.self.to(float_type(result_type(a.self, a.other)));
        const Tensor y = a.other.to(x.dtype());
        const Tensor is_first = real(x) >= real(y);
        const Tensor larger = where(is_first, x, y);
        const Tensor smaller = where(is_first, y, x);
        // Factoring out the larger term avoids overflow. Equal infinities are set aside, as their difference
        // is NaN.
        return where(isinf(real(x)) & (x == y), x, larger + log1p(exp(smaller - larger)));
      },
};

TAPER_OP(logaddexp2, "aten::logaddexp2(Tensor self, Tensor other) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        return logaddexp(a.self * std::numbers::ln2, a.other * std::numbers::ln2) / std::numbers::ln2;
      },
};
TAPER_OP(xlogy_Scalar_Self, "aten::xlogy.Scalar_Self(Scalar self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return xlogy(wrap(a.self), a.other); }};
TAPER_OP(xlogy_Scalar_Other, "aten::xlogy.Scalar_Other(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return xlogy(a.self, wrap(a.other)); }};
TAPER_OP(float_power_Tensor_Scalar,
         "aten::float_power.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return float_power(a.self, wrap(a.exponent)); },
};
TAPER_OP(float_power_Scalar, "aten::float_power.Scalar(Scalar self, Tensor exponent) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return float_power(wrap(a.self), a.exponent); },
};

TAPER_OP(float_power_Tensor_Tensor,
         "aten::float_power.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref =
      [](const Args& a) {
        const DType dtype = widest_type(result_type(a.self, a.exponent));
        return pow(a.self.to(dtype), a.exponent.to(dtype));
      },
};

TAPER_OP(heaviside, "aten::heaviside(Tensor self, Tensor values) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return where(a.self == 0, a.values, (a.self > 0).to(check_same_dtype(a.self, a.values)));
      },
};

}  // namespace taper::detail
