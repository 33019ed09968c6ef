// Pointwise operators of one tensor.
#include <numbers>

#include "ops/support/define.h"

namespace taper::detail {
namespace {

const Tensor& check_not_bool(const Tensor& t) {
  check(t.dtype() != DType::bool_,
        "bool tensors are not supported. For a mask, use logical_not or logical_xor");
  return t;
}

Tensor erf_derivative(const Tensor& x) { return exp(-square(x)) * (2 * std::numbers::inv_sqrtpi); }

double largest_finite(DType dtype) {
  switch (dtype) {
    case DType::float16:
      return 65504;
    case DType::bfloat16:
      return 0x1.FEp127;
    case DType::float32:
      return std::numeric_limits<float>::max();
    default:
      return std::numeric_limits<double>::max();
  }
}

}  // namespace

TAPER_OP(abs, "aten::abs(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::abs, Promotion::to_real, {&check_not_bool(a.self)}}; },
  .vjp = {Arg::self, Arg::self, [](const Args& a, const Back& b) { return b.grad * sgn(a.self); }},
};
TAPER_OP(neg, "aten::neg(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::neg, Promotion::common, {&check_not_bool(a.self)}}; },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return -b.grad; }},
};
TAPER_OP(sign, "aten::sign(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::sign, Promotion::common, {&a.self}}; },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};
TAPER_OP(signbit, "aten::signbit(Tensor self) -> Tensor"){
  .tags = Tag::writes_exact,
  .map = [](const Args& a) { return Map{PointwiseOp::signbit, Promotion::to_bool, {&a.self}}; },
};
TAPER_OP(ceil, "aten::ceil(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::ceil, Promotion::common, {&check_not_bool(a.self)}}; },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};
TAPER_OP(floor, "aten::floor(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::floor, Promotion::common, {&check_not_bool(a.self)}}; },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};
TAPER_OP(round, "aten::round(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::round, Promotion::common, {&check_not_bool(a.self)}}; },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};
TAPER_OP(trunc, "aten::trunc(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::trunc, Promotion::common, {&check_not_bool(a.self)}}; },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};

TAPER_OP(reciprocal, "aten::reciprocal(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::reciprocal, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, kResult,
          [](const Args&, const Back& b) { return -b.grad * conjugate(b.result * b.result); }},
};
TAPER_OP(sqrt, "aten::sqrt(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::sqrt, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, kResult, [](const Args&, const Back& b) { return b.grad / (conjugate(b.result) * 2); }},
};
TAPER_OP(rsqrt, "aten::rsqrt(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::rsqrt, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, kResult,
          [](const Args&, const Back& b) { return b.grad * conjugate(pow(b.result, 3)) * -0.5; }},
};
TAPER_OP(exp, "aten::exp(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::exp, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, kResult, [](const Args&, const Back& b) { return b.grad * conjugate(b.result); }},
};
TAPER_OP(expm1, "aten::expm1(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::expm1, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, kResult,
          [](const Args&, const Back& b) { return addcmul(b.grad, b.grad, conjugate(b.result)); }},
};
TAPER_OP(log, "aten::log(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::log, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self, [](const Args& a, const Back& b) { return b.grad / conjugate(a.self); }},
};
TAPER_OP(log1p, "aten::log1p(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::log1p, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self, [](const Args& a, const Back& b) { return b.grad / conjugate(a.self + 1); }},
};
TAPER_OP(log2, "aten::log2(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::log2, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return b.grad / conjugate(a.self * std::numbers::ln2); }},
};
TAPER_OP(log10, "aten::log10(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::log10, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return b.grad / conjugate(a.self * std::numbers::ln10); }},
};
TAPER_OP(sin, "aten::sin(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::sin, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self, [](const Args& a, const Back& b) { return b.grad * conjugate(cos(a.self)); }},
};
TAPER_OP(cos, "aten::cos(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::cos, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return -b.grad * conjugate(sin(a.self)); }},
};
TAPER_OP(tan, "aten::tan(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::tan, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, kResult,
          [](const Args&, const Back& b) { return b.grad * conjugate(square(b.result) + 1); }},
};
TAPER_OP(asin, "aten::asin(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::asin, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return b.grad * conjugate(rsqrt(1 - square(a.self))); }},
};
TAPER_OP(acos, "aten::acos(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::acos, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return -b.grad * conjugate(rsqrt(1 - square(a.self))); }},
};
TAPER_OP(atan, "aten::atan(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::atan, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return b.grad / conjugate(square(a.self) + 1); }},
};
TAPER_OP(sinh, "aten::sinh(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::sinh, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return b.grad * conjugate(cosh(a.self)); }},
};
TAPER_OP(cosh, "aten::cosh(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::cosh, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return b.grad * conjugate(sinh(a.self)); }},
};
TAPER_OP(tanh, "aten::tanh(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::tanh, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, kResult, [](const Args&, const Back& b) { return tanh_backward(b.grad, b.result); }},
};
TAPER_OP(asinh, "aten::asinh(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::asinh, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return b.grad * conjugate(rsqrt(square(a.self) + 1)); }},
};
TAPER_OP(acosh, "aten::acosh(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::acosh, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) {
            return b.grad * conjugate(rsqrt(a.self + 1) * rsqrt(a.self - 1));
          }},
};
TAPER_OP(atanh, "aten::atanh(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::atanh, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return b.grad / conjugate(1 - square(a.self)); }},
};
TAPER_OP(erf, "aten::erf(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::erf, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self, [](const Args& a, const Back& b) { return b.grad * erf_derivative(a.self); }},
};
TAPER_OP(erfc, "aten::erfc(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::erfc, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return -b.grad * erf_derivative(a.self); }},
};
TAPER_OP(sigmoid, "aten::sigmoid(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::sigmoid, Promotion::to_float, {&a.self}}; },
  .vjp = {Arg::self, kResult, [](const Args&, const Back& b) { return sigmoid_backward(b.grad, b.result); }},
};

TAPER_OP(bitwise_not, "aten::bitwise_not(Tensor self) -> Tensor"){
  .accepts = [](const Args& a) { return a.self.dtype() != DType::bool_; },
  .map = [](const Args& a) { return Map{PointwiseOp::bitwise_not, Promotion::integers, {&a.self}}; },
  .ref =
      [](const Args& a) {
        return a.self.dtype() == DType::bool_ ? logical_not(a.self)
                                              : (-1 - a.self.to(DType::int64)).to(a.self.dtype());
      },
};

TAPER_OP(logical_not, "aten::logical_not(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return a.self == false; }};
TAPER_OP(isnan, "aten::isnan(Tensor self) -> Tensor"){.ref = [](const Args& a) { return a.self != a.self; }};
TAPER_OP(isinf, "aten::isinf(Tensor self) -> Tensor"){
  .ref =
      [](const Args& a) {
        return is_integral(a.self.dtype()) ? zeros_like(a.self, DType::bool_) : abs(a.self) == kInfinity;
      },
};

TAPER_OP(isfinite, "aten::isfinite(Tensor self) -> Tensor"){
  .ref =
      [](const Args& a) {
        return is_integral(a.self.dtype()) ? ones_like(a.self, DType::bool_) : abs(a.self) < kInfinity;
      },
};

TAPER_OP(isposinf, "aten::isposinf(Tensor self) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return a.self == kInfinity; },
};
TAPER_OP(isneginf, "aten::isneginf(Tensor self) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return a.self == -kInfinity; },
};
TAPER_OP(square, "aten::square(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return pow(a.self, 2); },
};

TAPER_OP(sgn, "aten::sgn(Tensor self) -> Tensor"){
  .ref =
      [](const Args& a) {
        if (!is_complex(a.self.dtype())) return sign(a.self);
        const Tensor magnitude = abs(a.self);
        return a.self / masked_fill(magnitude, magnitude == 0, 1);
      },
};
TAPER_OP(frac,
         "aten::frac(Tensor self) -> Tensor"){.ref = [](const Args& a) { return a.self - trunc(a.self); }};
TAPER_OP(exp2, "aten::exp2(Tensor self) -> Tensor"){.ref = [](const Args& a) { return pow(2.0, a.self); }};
TAPER_OP(deg2rad, "aten::deg2rad(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return a.self * (std::numbers::pi / 180); }};
TAPER_OP(rad2deg, "aten::rad2deg(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return a.self * (180 / std::numbers::pi); }};

TAPER_OP(sinc, "aten::sinc(Tensor self) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor angle = a.self * std::numbers::pi;
        // At 0 the Taylor series gives the right derivatives. The other branch must not divide by 0 there, or
        // the gradient would be NaN.
        return where(angle == 0, 1 - square(angle) / 6, sin(angle) / masked_fill(angle, angle == 0, 1));
      },
};

TAPER_OP(logit, "aten::logit(Tensor self, float? eps=None) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor x = a.eps ? clamp(a.self, *a.eps, 1 - *a.eps) : a.self.to(float_type(a.self.dtype()));
        return log(x / (1 - x));
      },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return logit_backward(b.grad, a.self, a.eps); }},
};

TAPER_OP(round_decimals, "aten::round.decimals(Tensor self, *, int decimals) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check_floating(a.self);
        const double scale = std::pow(10.0, std::abs(a.decimals));
        return a.decimals < 0 ? round(a.self / scale) * scale : round(a.self * scale) / scale;
      },
};

TAPER_OP(nan_to_num,
         "aten::nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        const DType dtype = a.self.dtype();
        if (is_integral(dtype)) return a.self.clone();
        if (is_complex(dtype))
          return view_as_complex(nan_to_num(view_as_real(a.self.contiguous()), a.nan, a.posinf, a.neginf));
        const double largest = largest_finite(dtype);
        const Tensor finite = where(isposinf(a.self), a.posinf.value_or(largest),
                                    where(isneginf(a.self), a.neginf.value_or(-largest), a.self));
        return where(isnan(a.self), a.nan.value_or(0), finite);
      },
};

TAPER_OP(isreal, "aten::isreal(Tensor self) -> Tensor"){
  .ref =
      [](const Args& a) {
        return is_complex(a.self.dtype()) ? imag(a.self) == 0 : ones_like(a.self, DType::bool_);
      },
};
TAPER_OP(positive, "aten::positive(Tensor(a) self) -> Tensor(a)"){
  .ref = [](const Args& a) { return check_not_bool(a.self); }};

}  // namespace taper::detail
