// Activation functions and clamping.
#include <cfloat>

#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Whether the clamp kernel can take `bound` as a constant. It cannot if the bound is NaN or promotes the
// dtype.
bool is_plain_bound(const std::optional<Scalar>& bound, DType dtype) {
  if (!bound) return true;
  if (!bound->is_floating_point()) return dtype != DType::bool_;
  return is_floating_point(dtype) && !std::isnan(bound->example_().to<double>());
}

Tensor wrap_bound(const std::optional<Scalar>& bound) { return bound ? wrap(*bound) : Tensor(); }

}  // namespace

TAPER_OP(clamp, "aten::clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor"){
  .accepts =
      [](const Args& a) {
        return (a.min || a.max) && is_plain_bound(a.min, a.self.dtype()) &&
               is_plain_bound(a.max, a.self.dtype());
      },
  .map =
      [](const Args& a) {
        const DType dtype = a.self.dtype();
        return Map{PointwiseOp::clamp,
                   Promotion::common,
                   {&a.self},
                   check_fits(a.min.value_or(lowest_value(dtype)), dtype),
                   check_fits(a.max.value_or(highest_value(dtype)), dtype)};
      },
  .ref = [](const Args& a) { return clamp(a.self, wrap_bound(a.min), wrap_bound(a.max)); },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) {
            const Tensor raised = a.min ? where(a.self >= *a.min, b.grad, 0) : b.grad;
            return a.max ? where(a.self <= *a.max, raised, 0) : raised;
          }},
};

TAPER_OP(clamp_Tensor, "aten::clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.min.defined() || a.max.defined(), "at least one of min and max must be given");
        const Tensor raised = a.min.defined() ? maximum(a.self, a.min) : a.self;
        return a.max.defined() ? minimum(raised, a.max) : raised;
      },
  .vjp = {Arg::self | Arg::min | Arg::max, Arg::self | Arg::min | Arg::max,
          [](const Args& a, const Back& b) {
            const Tensor low = a.min.defined() ? a.min : wrap(-kInfinity);
            const Tensor high = a.max.defined() ? a.max : wrap(kInfinity);
            // The gradient goes to whichever argument gave the result. If min exceeds max, that is always
            // max.
            const auto grad_for = [&](uint32_t argument, const Tensor& t, const Tensor& selected) {
              return b.needs(argument) ? sum_to(where(selected, b.grad, 0), t) : Tensor();
            };
            return std::array{grad_for(Arg::self, a.self, (a.self >= low) & (a.self <= high)),
                              grad_for(Arg::min, low, (a.self < low) & (low < high)),
                              grad_for(Arg::max, high, (a.self > high) | (high < low))};
          }},
};

TAPER_OP(clamp_min, "aten::clamp_min(Tensor self, Scalar min) -> Tensor"){
  .ref = [](const Args& a) { return clamp(a.self, a.min, kNone); }};
TAPER_OP(clamp_max, "aten::clamp_max(Tensor self, Scalar max) -> Tensor"){
  .ref = [](const Args& a) { return clamp(a.self, kNone, a.max); }};
TAPER_OP(clamp_min_Tensor, "aten::clamp_min.Tensor(Tensor self, Tensor min) -> Tensor"){
  .ref = [](const Args& a) { return clamp(a.self, a.min, Tensor()); }};
TAPER_OP(clamp_max_Tensor, "aten::clamp_max.Tensor(Tensor self, Tensor max) -> Tensor"){
  .ref = [](const Args& a) { return clamp(a.self, Tensor(), a.max); }};
TAPER_OP(clip, "aten::clip(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor"){
  .ref = [](const Args& a) { return clamp(a.self, a.min, a.max); }};
TAPER_OP(clip_Tensor, "aten::clip.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor"){
  .ref = [](const Args& a) { return clamp(a.self, a.min, a.max); }};

TAPER_OP(relu, "aten::relu(Tensor self) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.self.dtype() != DType::bool_, "bool tensors are not supported");
        return clamp(a.self, 0, kNone);
      },
  .vjp = {Arg::self, kResult,
          [](const Args&, const Back& b) { return threshold_backward(b.grad, b.result, 0); }},
};

TAPER_OP(hardtanh, "aten::hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor"){
  .ref =
      [](const Args& a) {
        if (!is_integral(a.self.dtype())) return clamp(a.self, a.min_val, a.max_val);
        check(a.self.dtype() != DType::bool_, "bool tensors are not supported");
        check(a.self.dtype() != DType::uint8 || a.min_val.to<int64_t>() >= 0,
              "an unsigned tensor cannot have the negative limit {}", a.min_val);
        return clamp(a.self, a.min_val.to<int64_t>(), a.max_val.to<int64_t>());
      },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) {
            return hardtanh_backward(b.grad, a.self, a.min_val, a.max_val);
          }},
};

TAPER_OP(relu6, "aten::relu6(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return hardtanh(a.self, 0, 6); }};
TAPER_OP(leaky_relu, "aten::leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor"){
  .map =
      [](const Args& a) {
        return Map{PointwiseOp::leaky_relu, Promotion::floats, {&a.self}, a.negative_slope};
      },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) {
            return leaky_relu_backward(b.grad, a.self, a.negative_slope, false);
          }},
};

TAPER_OP(silu, "aten::silu(Tensor self) -> Tensor"){
  .accepts = [](const Args& a) { return !is_complex(a.self.dtype()); },
  .map = [](const Args& a) { return Map{PointwiseOp::silu, Promotion::floats, {&a.self}}; },
  .ref = [](const Args& a) { return a.self * sigmoid(a.self); },
  .vjp = {Arg::self, Arg::self, [](const Args& a, const Back& b) { return silu_backward(b.grad, a.self); }},
};
TAPER_OP(hardsigmoid, "aten::hardsigmoid(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::hardsigmoid, Promotion::floats, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return hardsigmoid_backward(b.grad, a.self); }},
};
TAPER_OP(hardswish, "aten::hardswish(Tensor self) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::hardswish, Promotion::floats, {&a.self}}; },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return hardswish_backward(b.grad, a.self); }},
};

TAPER_OP(gelu, "aten::gelu(Tensor self, *, str approximate=\"none\") -> Tensor"){
  .map =
      [](const Args& a) {
        check(a.approximate == "none" || a.approximate == "tanh",
              "approximate must be 'none' or 'tanh', not '{}'", a.approximate);
        return Map{
          a.approximate == "tanh" ? PointwiseOp::gelu_tanh : PointwiseOp::gelu, Promotion::floats, {&a.self}};
      },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return gelu_backward(b.grad, a.self, a.approximate); }},
};

TAPER_OP(elu, "aten::elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check_floating(a.self);
        return where(a.self > 0, a.self, expm1(clamp_max(a.self, 0) * a.input_scale) * a.alpha) * a.scale;
      },
};

TAPER_OP(selu, "aten::selu(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return elu(a.self, 1.6732632423543772, 1.0507009873554805); }};
TAPER_OP(celu, "aten::celu(Tensor self, Scalar alpha=1.) -> Tensor"){
  .ref = [](const Args& a) { return elu(a.self, a.alpha, 1, scalar_op(Arithmetic::truediv, 1, a.alpha)); },
};

TAPER_OP(softplus, "aten::softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor"){
  .map =
      [](const Args& a) {
        return Map{PointwiseOp::softplus, Promotion::floats, {&a.self}, a.beta, a.threshold};
      },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) {
            return softplus_backward(b.grad, a.self, a.beta, a.threshold);
          }},
};

TAPER_OP(mish, "aten::mish(Tensor self) -> Tensor"){
  .tags = Tag::widen_half, .ref = [](const Args& a) { return a.self * tanh(softplus(a.self)); }};
// Above the threshold of 40, softplus(x) equals x even in float64.
TAPER_OP(log_sigmoid, "aten::log_sigmoid(Tensor self) -> Tensor"){
  .tags = Tag::widen_half, .ref = [](const Args& a) { return -softplus(-a.self, 1, 40); }};
TAPER_OP(threshold, "aten::threshold(Tensor self, Scalar threshold, Scalar value) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        return where(a.self <= a.threshold, scalar_tensor(a.value, a.self.dtype()), a.self);
      },
};

TAPER_OP(hardshrink, "aten::hardshrink(Tensor self, Scalar lambd=0.5) -> Tensor"){
  .ref = [](const Args& a) { return where(abs(a.self) <= a.lambd, 0, a.self); }};
TAPER_OP(softshrink, "aten::softshrink(Tensor self, Scalar lambd=0.5) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const auto lambd = a.lambd.example_().to<double>();
        check(lambd >= 0 && lambd <= (a.self.dtype() == DType::float64 ? DBL_MAX : FLT_MAX),
              "lambd must lie between 0 and the largest {}, not at {}", a.self.dtype(), lambd);
        return a.self - clamp(a.self, scalar_op(Arithmetic::neg, a.lambd), a.lambd);
      },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) { return softshrink_backward(b.grad, a.self, a.lambd); }},
};

TAPER_OP(prelu, "aten::prelu(Tensor self, Tensor weight) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref =
      [](const Args& a) {
        const int64_t channels = a.self.dim() > 1 ? a.self.size(1) : 1;
        check_rank(a.weight, 0, 1, "the weight");
        check(a.weight.numel() == 1 || a.weight.numel() == channels,
              "the weight has {} values for {} channels", a.weight.numel(), channels);
        check_same_dtype(a.self, a.weight);
        const Tensor slope =
            a.self.dim() > 1 ? broadcast_along(a.weight, 1, a.self.dim()) : a.weight.reshape({});
        return where(a.self > 0, a.self, a.self * slope);
      },
};

TAPER_OP(glu, "aten::glu(Tensor self, int dim=-1) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check(a.self.size(a.dim) % 2 == 0, "dimension {} of shape {} must be even", a.dim, a.self.shape());
        const Size half = size_of(a.self, a.dim) / 2;
        return a.self.slice(a.dim, 0, half) * sigmoid(a.self.slice(a.dim, half));
      },
};

}  // namespace taper::detail
