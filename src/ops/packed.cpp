// Products over weights that were packed at load, with what follows them fused in.
#include "ops/define.h"
#include "ops/products.h"

namespace taper::detail {
namespace {

bool is_depthwise(const Shape& weight, int64_t groups) {
  return groups > 1 && weight[0] == groups && weight[1] == 1;
}

// A weight is [outputs, inputs, kernel...]. Packed, it is [taps, channels] if depthwise, and otherwise
// [groups, panels, taps * inputs, width].
Shape packed_shape(const Shape& weight, int64_t groups) {
  check(weight.size() >= 2 && groups > 0 && weight[0] % groups == 0,
        "a weight of shape {} cannot be packed in {} groups", weight, groups);
  const int64_t depth = product(weight.slice(1, weight.size()));
  if (is_depthwise(weight, groups)) return {depth, groups};
  const int64_t width = cpu::panel_width(weight[0] / groups);
  return {groups, ceil_div(weight[0] / groups, width), depth, width};
}

Tensor unpacked(const Tensor& packed, const Shape& weight, int64_t groups) {
  const Tensor rows =
      is_depthwise(weight, groups) ? packed.t() : packed.mT().flatten(1, 2).slice(1, 0, weight[0] / groups);
  return rows.reshape(Shape{weight[0]} + weight.slice(2, weight.size()) + Shape{weight[1]}).movedim(-1, 1);
}

template <class Args>
Tail tail_of(const Args& a) {
  return {a.bias, a.residual, static_cast<Step>(a.step), a.p, a.q};
}

template <class Args>
void check_packed(const Args& a, int64_t groups, const Shape& result) {
  check(fits_float32(a.input.dtype()), "expected float32 or a 16-bit float, not {}", a.input.dtype());
  check(a.packed.dtype() == DType::float32 && a.packed.is_contiguous() &&
            a.packed.shape() == packed_shape(a.weight_shape, groups),
        "the packed weight is not what pack_weight gives for shape {}", a.weight_shape);
  check(!a.bias.defined() || a.bias.shape() == Shape{a.weight_shape[0]}, "the bias must have {} elements",
        a.weight_shape[0]);
  check(a.step >= 0 && a.step < static_cast<int64_t>(Step::add) &&
            cpu::step_function(static_cast<Step>(a.step), DType::float32),
        "step {} is not an activation", a.step);
  if (a.residual.defined()) broadcast_strides(a.residual, result);
}

template <class Args>
Tensor with_tail(const Args& a, const Tensor& product) {
  return activate(a.residual.defined() ? product + a.residual : product, a.step, a.p, a.q)
      .to(a.input.dtype());
}

// Calls run(result, epilogue) with everything in float32 and in `order`.
template <class Run>
void with_epilogue(const Context& c, const Tensor& out, const Shape& order, const Tail& tail, Run run) {
  const Tensor bias = dense(tail.bias, DType::float32);
  const bool expand = tail.residual.defined() && tail.residual.shape() != out.shape();
  const Tensor residual = dense(expand ? tail.residual.expand_as(out) : tail.residual, DType::float32, order);
  write_as(c, out, DType::float32, order, [&](const Tensor& result) {
    run(pointer<float>(result),
        cpu::Epilogue{pointer<float>(bias), pointer<float>(residual), tail.activation, {{tail.p, tail.q}}});
  });
}

}  // namespace

void run_linear(const Context& context, const Tensor& out, const Tensor& input,
                const cpu::RightMatrix& weight, const Tail& tail) {
  const int64_t n = out.shape().back();
  const int64_t k = input.shape().back();
  const bool usable = input.dtype() == DType::float32 && input.dim() == 2 && input.strides()[1] == 1;
  const Tensor x = usable ? input : dense(input, DType::float32);
  with_epilogue(context, out, row_major_order(out.dim()), tail,
                [&](float* result, const cpu::Epilogue& epilogue) {
                  cpu::gemm(context, {out.numel() / n, n, k}, [&](int64_t) {
                    return cpu::GemmOperands{
                      pointer<float>(x), usable ? x.strides()[0] : k, weight, result, n, epilogue};
                  });
                });
}

void run_convolution(const Context& context, const Tensor& out, const Tensor& input,
                     const cpu::Convolution& convolution, const Tensor& packed, const Tail& tail) {
  cpu::Operand image = operand(input);
  std::rotate(image.strides.begin() + 1, image.strides.begin() + 2, image.strides.end());
  with_epilogue(context, out, channels_last_order(out.dim()), tail,
                [&](float* result, const cpu::Epilogue& epilogue) {
                  const auto weight = cpu::RightMatrix::packed(pointer<float>(packed), packed.shape().back());
                  cpu::convolve(context, convolution, result, image, weight,
                                packed.numel() / packed.shape()[0], epilogue);
                });
}

TAPER_OP(pack_weight, "taper::pack_weight(Tensor weight, int groups) -> Tensor"){
  .meta = [](const Args& a) { return Spec{packed_shape(a.weight.shape(), a.groups), DType::float32}; },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Shape order = channels_last_order(a.weight.dim());
        if (is_depthwise(a.weight.shape(), a.groups)) {
          copy_into(c, out, a.weight.flatten(1).t());
          return cpu::kernels().flush_subnormals(pointer<float>(out), pointer<float>(out), out.numel());
        }
        const bool usable = a.weight.dtype() == DType::float32 && a.weight.dim() == 2;
        const Tensor weight = usable ? a.weight : dense(a.weight, DType::float32, order);
        const int64_t n = weight.size(0) / a.groups;
        const int64_t k = out.size(2);
        const int64_t row = usable ? weight.stride(0) : k;
        for (int64_t group = 0; group < a.groups; ++group) {
          const cpu::RightMatrix matrix{pointer<float>(weight) + group * n * row,
                                        usable ? weight.stride(1) : 1, row};
          cpu::pack_weight(c, pointer<float>(out) + group * out.stride(0), matrix, k, n);
        }
      },
};

TAPER_OP(packed_linear,
         "taper::packed_linear(Tensor input, Tensor packed, int[] weight_shape, Tensor? bias, Tensor? "
         "residual, int step, float p, float q) -> Tensor"){
  .meta =
      [](const Args& a) {
        check(a.weight_shape.size() == 2 && a.input.size(-1) == a.weight_shape[1],
              "an input of shape {} does not match a weight of shape {}", a.input.shape(), a.weight_shape);
        Shape shape = a.input.shape();
        shape.back() = a.weight_shape[0];
        check_packed(a, 1, shape);
        return Spec{shape, a.input.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        run_linear(c, out, a.input,
                   cpu::RightMatrix::packed(pointer<float>(a.packed), a.packed.shape().back()), tail_of(a));
      },
  .ref =
      [](const Args& a) {
        return with_tail(a, linear(widened(a.input), unpacked(a.packed, a.weight_shape, 1), widened(a.bias)));
      },
  .flops = [](const Args& a) { return 2 * a.input.numel() * a.weight_shape[0]; },
};

// The result is channels-last, whatever the input is.

TAPER_OP(packed_convolution,
         "taper::packed_convolution(Tensor input, Tensor packed, int[] weight_shape, Tensor? bias, Tensor? "
         "residual, int step, float p, float q, int[] stride, int[] padding, int[] dilation, int groups) -> "
         "Tensor"){
  .meta =
      [](const Args& a) {
        const Shape shape = output_shape(
            plan_convolution(a.input.shape(), a.weight_shape, a.stride, a.padding, a.dilation, a.groups));
        check_packed(a, a.groups, shape);
        return Spec{shape, a.input.dtype(), dense_strides(shape, channels_last_order(shape.size()))};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        run_convolution(
            c, out, a.input,
            plan_convolution(a.input.shape(), a.weight_shape, a.stride, a.padding, a.dilation, a.groups),
            a.packed, tail_of(a));
      },
  .ref =
      [](const Args& a) {
        const Tensor weight = unpacked(a.packed, a.weight_shape, a.groups);
        return with_tail(a, convolution(widened(a.input), weight, widened(a.bias), a.stride, a.padding,
                                        a.dilation, false, {0}, a.groups));
      },
  .flops =
      [](const Args& a) {
        const cpu::Convolution plan =
            plan_convolution(a.input.shape(), a.weight_shape, a.stride, a.padding, a.dilation, a.groups);
        return 2 * plan.batch * product(plan.window.output) * product(a.weight_shape);
      },
};

}  // namespace taper::detail
