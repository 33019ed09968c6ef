// ATen's backward operators for activation functions. The common ones have a pointwise kernel of their own.
#include <numbers>

#include "ops/support/define.h"

namespace taper::detail {
namespace {

// The kernels do no type promotion, so other dtypes go to the ref.
template <class Args>
bool has_backward_kernel(const Args& a, const Tensor& x) {
  return a.grad_output.dtype() == x.dtype() && (x.dtype() == DType::float32 || x.dtype() == DType::float64);
}

}  // namespace

TAPER_OP(threshold_backward,
         "aten::threshold_backward(Tensor grad_output, Tensor self, Scalar threshold) -> Tensor"){
  .tags = Tag::widen_half,
  .accepts = [](const Args& a) { return has_backward_kernel(a, a.self); },
  .map =
      [](const Args& a) {
        return Map{
          PointwiseOp::threshold_backward, Promotion::floats, {&a.grad_output, &a.self}, a.threshold};
      },
  .ref = [](const Args& a) { return where(a.self <= a.threshold, 0, a.grad_output); },
};

TAPER_OP(sigmoid_backward, "aten::sigmoid_backward(Tensor grad_output, Tensor output) -> Tensor"){
  .tags = Tag::widen_half,
  .accepts = [](const Args& a) { return has_backward_kernel(a, a.output); },
  .map =
      [](const Args& a) {
        return Map{PointwiseOp::sigmoid_backward, Promotion::floats, {&a.grad_output, &a.output}};
      },
  .ref = [](const Args& a) { return a.grad_output * conjugate(a.output * (1 - a.output)); },
};

TAPER_OP(tanh_backward, "aten::tanh_backward(Tensor grad_output, Tensor output) -> Tensor"){
  .tags = Tag::widen_half,
  .accepts = [](const Args& a) { return has_backward_kernel(a, a.output); },
  .map =
      [](const Args& a) {
        return Map{PointwiseOp::tanh_backward, Promotion::floats, {&a.grad_output, &a.output}};
      },
  .ref = [](const Args& a) { return a.grad_output * conjugate(1 - square(a.output)); },
};

TAPER_OP(silu_backward, "aten::silu_backward(Tensor grad_output, Tensor self) -> Tensor"){
  .tags = Tag::widen_half,
  .accepts = [](const Args& a) { return has_backward_kernel(a, a.self); },
  .map =
      [](const Args& a) {
        return Map{PointwiseOp::silu_backward, Promotion::floats, {&a.grad_output, &a.self}};
      },
  .ref =
      [](const Args& a) {
        const Tensor gate = sigmoid(a.self);
        return a.grad_output * conjugate(addcmul(gate, a.self, gate * (1 - gate)));
      },
};

TAPER_OP(gelu_backward,
         "aten::gelu_backward(Tensor grad_output, Tensor self, *, str approximate=\"none\") -> Tensor"){
  .tags = Tag::widen_half,
  .accepts =
      [](const Args& a) {
        return has_backward_kernel(a, a.self) && a.self.dtype() == DType::float32 &&
               (a.approximate == "none" || a.approximate == "tanh");
      },
  .map =
      [](const Args& a) {
        return Map{a.approximate == "tanh" ? PointwiseOp::gelu_tanh_backward : PointwiseOp::gelu_backward,
                   Promotion::floats,
                   {&a.grad_output, &a.self}};
      },
  .ref =
      [](const Args& a) {
        check(a.approximate == "none" || a.approximate == "tanh",
              "approximate must be 'none' or 'tanh', not '{}'", a.approximate);
        const Tensor& x = a.self;
        constexpr double kScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;  // sqrt(2 / pi)
        if (a.approximate == "none") {
          // gelu(x) = x * cdf(x) for the normal distribution, so its derivative is cdf(x) + x * pdf(x).
          const Tensor twice_cdf = erf(x / std::numbers::sqrt2) + 1;
          return a.grad_output * addcmul(twice_cdf, x, exp(square(x) * -0.5), kScale) * 0.5;
        }
        // The approximation x * (1 + tanh(u)) / 2 equals x * sigmoid(2 * u), where u = kScale * (x + kCubic *
        // x^3).
        constexpr double kCubic = 0.044715;
        const Tensor gate = sigmoid(add(x, pow(x, 3), kCubic) * (2 * kScale));
        return a.grad_output * addcmul(gate, add(x, pow(x, 3), 3 * kCubic), gate * (1 - gate), 2 * kScale);
      },
};

TAPER_OP(
        hardtanh_backward,
        "aten::hardtanh_backward(Tensor grad_output, Tensor self, Scalar min_val, Scalar max_val) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return where((a.self <= a.min_val) | (a.self >= a.max_val), 0, a.grad_output); },
};

TAPER_OP(leaky_relu_backward,
         "aten::leaky_relu_backward(Tensor grad_output, Tensor self, Scalar negative_slope, bool "
         "self_is_result) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return where(a.self > 0, a.grad_output, a.grad_output * a.negative_slope); },
};

TAPER_OP(hardsigmoid_backward, "aten::hardsigmoid_backward(Tensor grad_output, Tensor self) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return where(abs(a.self) < 3, a.grad_output * (1.0F / 6), 0); },
};

TAPER_OP(hardswish_backward, "aten::hardswish_backward(Tensor grad_output, Tensor self) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        return where(a.self <= -3, 0, where(a.self < 3, a.grad_output * (a.self / 3 + 0.5), a.grad_output));
      },
};

TAPER_OP(elu_backward,
         "aten::elu_backward(Tensor grad_output, Scalar alpha, Scalar scale, Scalar input_scale, bool "
         "is_result, Tensor self_or_result) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor& x = a.self_or_result;
        // Below zero the result is saturation * (exp(x * input_scale) - 1), so the slope follows from either.
        const Scalar saturation = scalar_op(Arithmetic::mul, a.alpha, a.scale);
        const Tensor slope = a.is_result ? x + saturation : exp(clamp_max(x, 0) * a.input_scale) * saturation;
        return where(x <= 0, a.grad_output * slope * a.input_scale, a.grad_output * a.scale);
      },
};

TAPER_OP(softplus_backward,
         "aten::softplus_backward(Tensor grad_output, Tensor self, Scalar beta, Scalar threshold) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor z = scale_by(a.self, a.beta);
        return where(z > a.threshold, a.grad_output, a.grad_output * sigmoid(z));
      },
};

TAPER_OP(mish_backward, "aten::mish_backward(Tensor grad_output, Tensor self) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor gate = tanh(softplus(a.self));
        return a.grad_output * addcmul(gate, a.self * sigmoid(a.self), 1 - square(gate));
      },
};

// Only PyTorch's backward kernel reads the buffer. It is returned here so that exported graphs run.
TAPER_OP(log_sigmoid_forward, "aten::log_sigmoid_forward(Tensor self) -> (Tensor output, Tensor buffer)"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return std::array{log_sigmoid(a.self), exp(-abs(a.self.detach()))}; },
};

TAPER_OP(log_sigmoid_backward,
         "aten::log_sigmoid_backward(Tensor grad_output, Tensor self, Tensor buffer) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return a.grad_output * sigmoid(-a.self); },
};

TAPER_OP(glu_backward, "aten::glu_backward(Tensor grad_output, Tensor self, int dim) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        return pull_back([&](const TensorList& x) { return glu(x[0], a.dim); }, {a.self}, a.grad_output)[0];
      },
};

TAPER_OP(logit_backward, "aten::logit_backward(Tensor grad_output, Tensor self, float? eps=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        // As in PyTorch, the limits are rounded to the input's type.
        const Tensor low = a.self.new_full({}, a.eps.value_or(0));
        const Tensor x = upcast_half(a.self);
        // Outside the limits, the input was clamped if `eps` is given, and logit is undefined if not.
        const Tensor slope = upcast_half(a.grad_output) / (x * (1 - x));
        return where((a.self < low) | (a.self > 1 - low), a.eps ? 0 : std::nan(""), slope)
            .to(result_type(a.grad_output, a.self));
      },
};

TAPER_OP(hardshrink_backward,
         "aten::hardshrink_backward(Tensor grad_out, Tensor self, Scalar lambd) -> Tensor"){
  .ref = [](const Args& a) { return where(abs(a.self) <= a.lambd, 0, a.grad_out); },
};

TAPER_OP(softshrink_backward,
         "aten::softshrink_backward(Tensor grad_output, Tensor self, Scalar lambd) -> Tensor"){
  .ref = [](const Args& a) { return hardshrink_backward(a.grad_output, a.self, a.lambd); },
};

TAPER_OP(_prelu_kernel, "aten::_prelu_kernel(Tensor self, Tensor weight) -> Tensor"){
  .ref = [](const Args& a) { return where(a.self > 0, a.self, a.self * a.weight); },
};

TAPER_OP(_prelu_kernel_backward,
         "aten::_prelu_kernel_backward(Tensor grad_output, Tensor self, Tensor weight) -> (Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        return std::array{where(a.self > 0, a.grad_output, a.grad_output * a.weight),
                          where(a.self > 0, 0, a.grad_output * a.self)};
      },
};

TAPER_OP(_softmax_backward_data,
         "aten::_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) "
         "-> Tensor"){
  .ref =
      [](const Args& a) {
        const Tensor y = upcast_half(a.output);
        return (y * (a.grad_output - sum(y * a.grad_output, {a.dim}, true))).to(a.input_dtype);
      },
};

TAPER_OP(_log_softmax_backward_data,
         "aten::_log_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType "
         "input_dtype) -> Tensor"){
  .ref =
      [](const Args& a) {
        const Tensor grad = upcast_half(a.grad_output);
        return addcmul(grad, exp(upcast_half(a.output)), sum(grad, {a.dim}, true), -1).to(a.input_dtype);
      },
};

TAPER_OP(native_dropout_backward,
         "aten::native_dropout_backward(Tensor grad_output, Tensor mask, float scale) -> Tensor"){
  .ref = [](const Args& a) { return a.grad_output * a.mask * a.scale; },
};

}  // namespace taper::detail
