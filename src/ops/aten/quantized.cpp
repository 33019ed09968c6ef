// PyTorch's quantize, dequantize and fake-quantize operators. A value x is stored as the integer "level"
// round(x / scale) + zero_point, clamped to [quant_min, quant_max]. Each ref rounds in the same order as
// PyTorch's.
#include "backends/cpu/kernels/kernels.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"

namespace taper::detail {
namespace {

template <class Args>
void check_quant_range(const Args& a) {
  check(is_integral(a.dtype) && a.dtype != DType::bool_ && itemsize(a.dtype) <= 4, "cannot quantize to {}",
        a.dtype);
  check(a.quant_min >= lowest_value(a.dtype).template to<int64_t>() &&
            a.quant_max <= highest_value(a.dtype).template to<int64_t>(),
        "{} cannot hold the range from {} to {}", a.dtype, a.quant_min, a.quant_max);
}

// Views one value for each index of `axis` so that it broadcasts over `like`.
Tensor per_channel_view(const Tensor& values, int64_t axis, const Tensor& like) {
  return values.defined() ? broadcast_along(values, wrap_dim(axis, like.dim()), like.dim()) : values;
}

Tensor unclamped_levels(const Tensor& x, const Tensor& scale, const Tensor& zero) {
  return round(upcast_half(x) * reciprocal(scale).to(wide_type(x.dtype()))) + zero.to(wide_type(x.dtype()));
}

Tensor to_integers(const Tensor& levels, const Tensor& low, const Tensor& high, DType dtype) {
  return minimum(maximum(levels, low), high).to(dtype);
}

Tensor dequantize_levels(const Tensor& q, DType dtype, const Tensor& scale, const Tensor& zero,
                         DType result) {
  check(q.dtype() == dtype, "expected {}, not {}", dtype, q.dtype());
  if (is_byte(dtype) && result != DType::float64) return dequantize_bytes(q, scale, zero, result);
  const Tensor wide = q.to(wide_type(result));
  return ((zero.defined() ? wide - zero : wide) * scale).to(result);
}

// Views a matrix as [rows, groups, group size].
Tensor split_into_groups(const Tensor& t, const Tensor& scales, int64_t size) {
  check_rank(t, 2, 2);
  check(size > 0, "the group size must be positive");
  return t.unflatten(1, {scales.size(-1), -1});
}

// Views one value for each group so that it broadcasts over `grouped`.
Tensor per_group_view(const Tensor& values, const Tensor& grouped) {
  return values.defined() ? values.reshape({size_of(grouped, 0), size_of(grouped, 1), 1}) : values;
}

// The minimum and the maximum, widened to include 0 so that 0 can be represented exactly.
std::array<Tensor, 2> range_including_zero(const Tensor& t) {
  return {clamp_max(amin(t), 0).reshape({1}), clamp_min(amax(t), 0).reshape({1})};
}

// The int8 scale and zero point of each row. The zero point is computed from the end that gives the smaller
// error.
std::array<Tensor, 2> asymmetric_token_qparams(const Tensor& x) {
  const Tensor low = clamp_max(amin(x, {-1}, true), 0);
  const Tensor high = clamp_min(amax(x, {-1}, true), 0);
  const Tensor scale = clamp_min((high - low) / 255.0, epsilon_of(DType::float32));
  const Tensor zero =
      where((low / scale - 128) + (high / scale + 127) > 0, -128 - low / scale, 127 - high / scale);
  return {scale.to(DType::float64), round(clamp(zero, -128, 127)).to(DType::int64)};
}

// Quantizes and dequantizes in floating point. A NaN takes the lowest level.
template <class Args>
Tensor fake_quantize_ref(const Args& a, const Tensor& x, const Tensor& scale, const Tensor& zero) {
  check_floating(x);
  check(a.quant_min <= a.quant_max, "quant_min must not be above quant_max");
  const Tensor levels = unclamped_levels(x, scale, zero);
  return ((where(levels > a.quant_min, clamp_max(levels, a.quant_max), a.quant_min) - zero) * scale)
      .to(x.dtype());
}

// The straight-through estimator: the gradient passes unchanged, except where the value was clamped.
template <class Args>
Tensor straight_through_grad(const Args& a, const Tensor& grad, const Tensor& x, const Tensor& scale,
                             const Tensor& zero) {
  const Tensor levels = unclamped_levels(x, scale, zero);
  return grad * ((levels >= a.quant_min) & (levels <= a.quant_max));
}

Tensor float32_scalar(double value) { return scalar_tensor(value, DType::float32); }
// For a scale or a zero point that is given as a tensor of one element.
Tensor as_0d(const Tensor& t) { return t.reshape(Shape()); }

}  // namespace

TAPER_OP(quantize_per_tensor,
         "quantized_decomposed::quantize_per_tensor(Tensor input, float scale, int zero_point, int "
         "quant_min, int quant_max, ScalarType dtype) -> Tensor"){
  .tags = Tag::no_gradient,
  .accepts =
      [](const Args& a) {
        return is_byte(a.dtype) && fits_float32(a.input.dtype()) && a.zero_point > -1024 &&
               a.zero_point < 1024 && a.quant_min <= a.quant_max;
      },
  .meta =
      [](const Args& a) {
        check_quant_range(a);
        return like_spec(a.input, a.dtype);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor x = as_dense(a.input, DType::float32, order_of(out));
        const cpu::Quantizer q{static_cast<float>(1 / a.scale), static_cast<int32_t>(a.zero_point),
                               static_cast<int32_t>(a.quant_min), static_cast<int32_t>(a.quant_max)};
        c.parallel_for(ceil_div(x.numel(), 64), 16, [&](int64_t begin, int64_t end) {
          cpu::kernels().quantize(pointer<uint8_t>(out) + begin * 64, 0, pointer<float>(x) + begin * 64, 0, 1,
                                  std::min(end * 64, x.numel()) - begin * 64, q);
        });
      },
  .ref =
      [](const Args& a) {
        check_quant_range(a);
        return clamp(round(upcast_half(a.input) * (1 / a.scale)) + a.zero_point, a.quant_min, a.quant_max)
            .to(a.dtype);
      },
};

TAPER_OP(quantize_per_tensor_tensor,
         "quantized_decomposed::quantize_per_tensor.tensor(Tensor input, Tensor scale, Tensor zero_point, "
         "int quant_min, int quant_max, ScalarType dtype) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        check_quant_range(a);
        return clamp(unclamped_levels(a.input, as_0d(a.scale), as_0d(a.zero_point)), a.quant_min, a.quant_max)
            .to(a.dtype);
      },
};

TAPER_OP(quantize_per_tensor_tensor2,
         "quantized_decomposed::quantize_per_tensor.tensor2(Tensor input, Tensor scale, Tensor zero_point, "
         "Tensor quant_min, Tensor quant_max, ScalarType dtype) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return to_integers(unclamped_levels(a.input, as_0d(a.scale), as_0d(a.zero_point)), as_0d(a.quant_min),
                           as_0d(a.quant_max), a.dtype);
      },
};

TAPER_OP(quantize_per_channel,
         "quantized_decomposed::quantize_per_channel(Tensor input, Tensor scales, Tensor zero_points, int "
         "axis, int quant_min, int quant_max, ScalarType dtype) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        check_quant_range(a);
        const Tensor levels =
            round(upcast_half(a.input) * reciprocal(per_channel_view(a.scales, a.axis, a.input)));
        return clamp(levels + per_channel_view(a.zero_points, a.axis, a.input), a.quant_min, a.quant_max)
            .to(a.dtype);
      },
};

TAPER_OP(quantize_per_token,
         "quantized_decomposed::quantize_per_token(Tensor input, Tensor scales, Tensor zero_points, int "
         "quant_min, int quant_max, ScalarType dtype) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        check_quant_range(a);
        return clamp(round(a.input * reciprocal(a.scales) + a.zero_points), a.quant_min, a.quant_max)
            .to(a.dtype);
      },
};

TAPER_OP(quantize_per_channel_group,
         "quantized_decomposed::quantize_per_channel_group(Tensor input, Tensor scales, Tensor zero_points, "
         "int quant_min, int quant_max, ScalarType dtype, int group_size) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        const Tensor x = split_into_groups(a.input, a.scales, a.group_size);
        return quantize_per_token(x, per_group_view(a.scales, x), per_group_view(a.zero_points, x),
                                  a.quant_min, a.quant_max, a.dtype)
            .flatten(1);
      },
};

TAPER_OP(dequantize_per_tensor,
         "quantized_decomposed::dequantize_per_tensor(Tensor input, float scale, int zero_point, int "
         "quant_min, int quant_max, ScalarType dtype, *, ScalarType? out_dtype=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return dequantize_levels(a.input, a.dtype, scalar_tensor(a.scale, DType::float64),
                                 scalar_tensor(a.zero_point, DType::int32),
                                 a.out_dtype.value_or(DType::float32));
      },
};

TAPER_OP(dequantize_per_tensor_tensor,
         "quantized_decomposed::dequantize_per_tensor.tensor(Tensor input, Tensor scale, Tensor zero_point, "
         "int quant_min, int quant_max, ScalarType dtype, *, ScalarType? out_dtype=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return dequantize_levels(a.input, a.dtype, as_0d(a.scale), as_0d(a.zero_point),
                                 a.out_dtype.value_or(DType::float32));
      },
};

TAPER_OP(dequantize_per_tensor_tensor2,
         "quantized_decomposed::dequantize_per_tensor.tensor2(Tensor input, Tensor scale, Tensor zero_point, "
         "Tensor quant_min, Tensor quant_max, ScalarType dtype, *, ScalarType? out_dtype=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return dequantize_per_tensor(a.input, a.scale, a.zero_point, 0, 0, a.dtype, a.out_dtype);
      },
};

TAPER_OP(dequantize_per_channel,
         "quantized_decomposed::dequantize_per_channel(Tensor input, Tensor scales, Tensor? zero_points, int "
         "axis, int quant_min, int quant_max, ScalarType dtype, *, ScalarType? out_dtype=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return dequantize_levels(a.input, a.dtype, per_channel_view(a.scales, a.axis, a.input),
                                 per_channel_view(a.zero_points, a.axis, a.input),
                                 a.out_dtype.value_or(DType::float32));
      },
};

TAPER_OP(dequantize_per_token,
         "quantized_decomposed::dequantize_per_token(Tensor input, Tensor scales, Tensor zero_points, int "
         "quant_min, int quant_max, ScalarType dtype, ScalarType output_dtype) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return dequantize_levels(a.input, a.input.dtype(), a.scales, a.zero_points, a.output_dtype);
      },
};

TAPER_OP(dequantize_per_channel_group,
         "quantized_decomposed::dequantize_per_channel_group(Tensor input, Tensor scales, Tensor? "
         "zero_points, int quant_min, int quant_max, ScalarType dtype, int group_size, ScalarType "
         "output_dtype) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        const Tensor q = split_into_groups(a.input, a.scales, a.group_size);
        return dequantize_levels(q, q.dtype(), per_group_view(a.scales, q), per_group_view(a.zero_points, q),
                                 a.output_dtype)
            .flatten(1);
      },
};

TAPER_OP(choose_qparams_tensor,
         "quantized_decomposed::choose_qparams.tensor(Tensor input, int quant_min, int quant_max, float eps, "
         "ScalarType dtype) -> (Tensor, Tensor)"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        check_quant_range(a);
        const auto [low, high] = range_including_zero(a.input);
        const Tensor scale =
            clamp_min(upcast_half((high - low) / static_cast<double>(a.quant_max - a.quant_min)), a.eps);
        const Tensor zero = clamp(a.quant_min - round(low / scale), a.quant_min, a.quant_max);
        return std::array{scale.to(DType::float64), zero.to(DType::int64)};
      },
};

TAPER_OP(choose_qparams_symmetric_tensor,
         "quantized_decomposed::choose_qparams_symmetric.tensor(Tensor input, int quant_min, int quant_max, "
         "float eps, ScalarType dtype) -> (Tensor, Tensor)"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        check_quant_range(a);
        const auto [low, high] = range_including_zero(a.input);
        const Tensor scale = clamp_min(
            upcast_half(maximum(-low, high) / (static_cast<double>(a.quant_max - a.quant_min) / 2)), a.eps);
        return std::array{scale.to(DType::float64),
                          full_like(scale, a.dtype == DType::uint8 ? 128 : 0, DType::int64)};
      },
};

TAPER_OP(
        choose_qparams_per_token,
        "quantized_decomposed::choose_qparams_per_token(Tensor input, ScalarType dtype) -> (Tensor, Tensor)"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        check(a.dtype == DType::int8, "expected int8, not {}", a.dtype);
        const Tensor largest = amax(abs(a.input), {-1}, true);
        const Tensor scales =
            clamp_min(largest.dtype() == DType::float16 ? upcast_half(largest) : largest, 1e-5) / 127;
        return std::array{scales, zeros_like(scales)};
      },
};

TAPER_OP(choose_qparams_per_token_asymmetric,
         "quantized_decomposed::choose_qparams_per_token_asymmetric(Tensor input, ScalarType dtype) -> "
         "(Tensor, Tensor)"){
  .tags = Tag::no_gradient,
  .ref = [](const Args& a) { return asymmetric_token_qparams(a.input); },
};

TAPER_OP(_choose_qparams_per_token_asymmetric_impl,
         "quantized_decomposed::_choose_qparams_per_token_asymmetric_impl(Tensor input, ScalarType dtype) -> "
         "(Tensor, Tensor)"){
  .tags = Tag::no_gradient,
  .ref = [](const Args& a) { return asymmetric_token_qparams(a.input); },
};

TAPER_OP(convert_element_type_no_fuse,
         "quantized_decomposed::convert_element_type.no_fuse(Tensor input, ScalarType dtype) -> Tensor"){
  .tags = Tag::may_alias,
  .ref = [](const Args& a) { return a.input.to(a.dtype); },
};

// Where the range fits in a byte, this quantizes to real bytes and back, so that a following matmul can use
// the bytes.
TAPER_OP(fake_quantize_per_tensor_affine,
         "aten::fake_quantize_per_tensor_affine(Tensor self, float scale, int zero_point, int quant_min, int "
         "quant_max) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check(a.quant_min <= a.zero_point && a.zero_point <= a.quant_max,
              "the zero point must lie between quant_min and quant_max");
        if (a.quant_min < -255 || a.quant_max > 255 || a.quant_max - a.quant_min > 255 ||
            !fits_float32(a.self.dtype()))
          return fake_quantize_ref(a, a.self, float32_scalar(a.scale),
                                   float32_scalar(static_cast<double>(a.zero_point)));
        const double scale = static_cast<float>(a.scale);
        const int64_t zero = a.zero_point - a.quant_min;
        const Tensor bytes =
            quantize_per_tensor(a.self, scale, zero, 0, a.quant_max - a.quant_min, DType::uint8);
        return dequantize_per_tensor(bytes, scale, zero, 0, 255, DType::uint8, a.self.dtype());
      },
  .vjp = {Arg::self, Arg::self,
          [](const Args& a, const Back& b) {
            return straight_through_grad(a, b.grad, a.self, float32_scalar(a.scale),
                                         float32_scalar(static_cast<double>(a.zero_point)));
          }},
};

TAPER_OP(fake_quantize_per_tensor_affine_tensor_qparams,
         "aten::fake_quantize_per_tensor_affine.tensor_qparams(Tensor self, Tensor scale, Tensor zero_point, "
         "int quant_min, int quant_max) -> Tensor"){
  .ref = [](const Args& a) { return fake_quantize_ref(a, a.self, as_0d(a.scale), as_0d(a.zero_point)); },
  .vjp = {Arg::self, Arg::self | Arg::scale | Arg::zero_point,
          [](const Args& a, const Back& b) {
            return straight_through_grad(a, b.grad, a.self, as_0d(a.scale), as_0d(a.zero_point));
          }},
};

TAPER_OP(fake_quantize_per_channel_affine,
         "aten::fake_quantize_per_channel_affine(Tensor self, Tensor scale, Tensor zero_point, int axis, int "
         "quant_min, int quant_max) -> Tensor"){
  .ref =
      [](const Args& a) {
        return fake_quantize_ref(a, a.self, per_channel_view(a.scale, a.axis, a.self),
                                 per_channel_view(a.zero_point, a.axis, a.self));
      },
  .vjp = {Arg::self, Arg::self | Arg::scale | Arg::zero_point,
          [](const Args& a, const Back& b) {
            return straight_through_grad(a, b.grad, a.self, per_channel_view(a.scale, a.axis, a.self),
                                         per_channel_view(a.zero_point, a.axis, a.self));
          }},
};

TAPER_OP(fake_quant_per_channel,
         "quantized_decomposed::fake_quant_per_channel(Tensor input, Tensor scales, Tensor zero_points, int "
         "axis, int quant_min, int quant_max) -> Tensor"){
  .ref =
      [](const Args& a) {
        return fake_quantize_per_channel_affine(a.input, a.scales.to(DType::float32),
                                                a.zero_points.to(DType::int32), a.axis, a.quant_min,
                                                a.quant_max);
      },
};

}  // namespace taper::detail
