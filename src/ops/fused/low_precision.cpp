// Linear layers and convolutions whose packed weights have 16, 8 or 4 bits. Such a weight is packed in 32-bit
// words, each of which holds several input channels, and is stored as a float32 tensor. If `weight_shape` has
// two dimensions, the operator is a linear layer and `conv` is the default.
#include "ops/fused/fused_program.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"

namespace taper::detail {
namespace {

int64_t values_per_word(DType dtype) {
  check(itemsize(dtype) <= 4, "a word cannot hold {}", dtype);
  return 4 / itemsize(dtype);
}

// Returns the weight's shape with its input channels counted in words.
Shape shape_in_words(Shape weight, DType dtype) {
  check(weight.size() >= 2 && std::ranges::min(weight) > 0, "a weight of shape {} cannot be packed", weight);
  weight[1] = ceil_div(weight[1], values_per_word(dtype));
  return weight;
}

Shape packed_words_shape(const Shape& weight, DType dtype, int64_t groups) {
  const Shape words = shape_in_words(weight, dtype);
  check(groups > 0 && weight[0] % groups == 0, "a weight of shape {} cannot be packed in {} groups", weight,
        groups);
  const int64_t width = cpu::panel_width(weight[0] / groups);
  return {groups, ceil_div(weight[0] / groups, width), product(words.slice(1, words.size())), width};
}

// Returns `t` as a dense tensor of `dtype` with `dim` innermost, and with each group of channels padded to
// whole words. An int8 input is always copied, so that the caller may make it unsigned in place.
Tensor pad_to_words(const Context& c, const Tensor& t, int64_t dim, int64_t groups, DType dtype,
                    bool is_input = true) {
  const int64_t channels = t.size(dim) / groups;
  const int64_t padded = round_up(channels, values_per_word(dtype));
  const Shape order = order_with_last(t.dim(), dim);
  if (!(is_input && dtype == DType::int8) && padded == channels && t.dtype() == dtype && is_dense(t, order) &&
      reinterpret_cast<uintptr_t>(pointer(t)) % 4 == 0)
    return t;
  Shape shape = t.shape();
  shape[dim] = groups * padded;
  Tensor words = allocate({shape, dtype, dense_strides(shape, order)});
  if (padded == channels && dtype == DType::bfloat16 && t.dtype() == DType::float32 && is_input &&
      is_dense(t, order)) {
    c.parallel_for(ceil_div(t.numel(), 64), 16, [&](int64_t begin, int64_t end) {
      cpu::kernels().round_to_bfloat16(cpu::as_words(pointer(words)) + begin * 32,
                                       pointer<float>(t) + begin * 64,
                                       std::min(end * 64, t.numel()) - begin * 64);
    });
    return words;
  }
  if (padded == channels) {
    copy_into(c, words, t);
    return words;
  }
  std::memset(pointer(words), 0, nbytes(words));
  const Tensor to = words.unflatten(dim, {groups, padded});
  const Tensor from = t.unflatten(dim, {groups, channels});
  // If there are few channels, as in an image, they are copied one at a time, which makes the inner loops
  // long.
  const int64_t step = channels < 8 ? 1 : channels;
  for (int64_t i = 0; i < channels; i += step)
    copy_into(c, to.narrow(dim + 1, i, step), from.narrow(dim + 1, i, step));
  return words;
}

template <class Args>
bool is_linear(const Args& a) {
  return a.weight_shape.size() == 2;
}

template <class Args>
int64_t channel_dim(const Args& a) {
  return is_linear(a) ? a.input.dim() - 1 : 1;
}

template <class Args>
cpu::Convolution low_precision_plan(const Args& a) {
  return plan_convolution(a.input.shape(), a.weight_shape, a.conv);
}

template <class Args>
Shape result_shape(const Args& a) {
  if (!is_linear(a)) return output_shape(low_precision_plan(a));
  check(a.input.size(-1) == a.weight_shape[1] && a.input.dim() > 0 && a.conv.groups == 1,
        "an input of shape {} does not match a weight of shape {}", a.input.shape(), a.weight_shape);
  Shape shape = a.input.shape();
  shape.back() = a.weight_shape[0];
  return shape;
}

void check_packed_words(const Tensor& packed, const Shape& weight, DType dtype, int64_t groups) {
  check(packed.defined() && packed.dtype() == DType::float32 && packed.is_contiguous() &&
            packed.shape() == packed_words_shape(weight, dtype, groups),
        "the packed weight is not what pack_words gives for {} of shape {}", dtype, weight);
}

// Checks an optional tensor that has one value for each output channel.
void check_per_channel(const Tensor& t, DType dtype, int64_t count) {
  check(!t.defined() || (t.dtype() == dtype && t.shape() == Shape{count} && t.is_contiguous()),
        "expected {} contiguous values of {}, one for each output", count, dtype);
}

template <class Args>
Spec low_precision_spec(const Args& a, DType dtype) {
  const Shape shape = result_shape(a);
  check_per_channel(a.bias, DType::float32, a.weight_shape[0]);
  check_per_channel(a.scales, DType::float32, a.weight_shape[0]);
  check_epilogue(a.epilogue, a.operands, shape);
  return {shape, dtype, dense_strides(shape, order_with_last(shape.size(), channel_dim(a)))};
}

template <class Args>
Tensor unfused_matmul(const Args& a, const Tensor& input, const Tensor& weight) {
  const Tensor scaled = a.scales.defined() ? weight * broadcast_along(a.scales, 0, weight.dim()) : weight;
  return is_linear(a) ? linear(input, scaled, a.bias) : unfused_convolution(input, scaled, a.bias, a.conv);
}

// A uint8 weight holds two int4 values in each byte.
cpu::NumberFormat weight_format(DType dtype) {
  if (dtype == DType::bfloat16) return cpu::NumberFormat::bfloat16;
  if (dtype == DType::float16) return cpu::NumberFormat::float16;
  return dtype == DType::uint8 ? cpu::NumberFormat::int4 : cpu::NumberFormat::int8;
}

template <class Args>
cpu::PackedWeight scaled_weight(const Args& a, DType dtype) {
  cpu::PackedWeight weight = as_packed_weight(a.packed, weight_format(dtype));
  weight.column_scales = pointer<float>(a.scales);
  return weight;
}

// Multiplies words by words: bytes by int8 if there is a `quantized` epilogue, and otherwise bfloat16 by
// bfloat16. `input` comes from pad_to_words().
template <class Args>
void multiply_words(const Context& c, const Args& a, const Tensor& out, const Tensor& input,
                    const cpu::QuantizedEpilogue* quantized = nullptr) {
  const int64_t dim = channel_dim(a);
  const int64_t depth = input.shape()[dim] / values_per_word(input.dtype());
  const cpu::NumberFormat format = quantized ? cpu::NumberFormat::uint8 : cpu::NumberFormat::bfloat16;
  const cpu::PackedWeight weight = scaled_weight(a, quantized ? DType::int8 : DType::bfloat16);
  as_matrices(c, out, dim, {a.bias, a.operands, a.epilogue, quantized}, [&](const cpu::ResultMatrix& result) {
    if (is_linear(a)) {
      const cpu::LeftMatrix rows{cpu::as_words(pointer(input)), depth, format};
      return cpu::gemm(c, {out.numel() / a.weight_shape[0], a.weight_shape[0], depth},
                       cpu::GemmOperands{rows, weight, result.data, result.stride, &result.epilogue});
    }
    cpu::Convolution plan = low_precision_plan(a);
    plan.in_channels = depth;
    plan.input_format = format;
    if (quantized)
      plan.padding_word = cpu::Word{static_cast<uint32_t>(*quantized->input_zeros) * 0x01010101U};
    const Shape strides = dense_strides(Shape{plan.batch} + plan.window.input + Shape{depth});
    cpu::convolve(c, plan, result, {pointer(input), DType::float32, strides}, weight);
  });
}

template <class Args>
int64_t low_precision_flops(const Args& a) {
  return 2 * product(result_shape(a)) * product(a.weight_shape.slice(1, a.weight_shape.size()));
}

// Returns the shape of the tensor that was packed. A byte of a 4-bit weight holds two input channels.
Shape stored_shape(const op_low_precision_matmul::Args& a) {
  return a.weight_dtype == DType::uint8 ? Shape{a.weight_shape[0], a.weight_shape[1] / 2} : a.weight_shape;
}

Shape group_scales_shape(const Shape& weight) { return {weight[0], weight[1] / kInt4Group}; }

cpu::Quantizer quantizer_of(const QuantParams& params) {
  return {static_cast<float>(1 / params.scale), params.zero_point, params.quant_min, params.quant_max};
}

}  // namespace

// Concatenates the weights along their first dimension, converts them to `dtype` and packs them. The result
// has the layout of pack_weight's, with a word in place of each float.

TAPER_OP(pack_words, "taper::pack_words(Tensor[] weights, ScalarType dtype, int groups) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta =
      [](const Args& a) {
        return Spec{packed_words_shape(joined_shape(a.weights), a.dtype, a.groups), DType::float32};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor words =
            pad_to_words(c, a.weights.size() == 1 ? a.weights[0] : cat(a.weights), 1, 1, a.dtype, false);
        const int64_t n = words.size(0) / a.groups;
        const int64_t k = out.size(2);
        for (int64_t group = 0; group < a.groups; ++group) {
          const cpu::StridedMatrix matrix{cpu::as_words(pointer(words)) + group * n * k, 1, k,
                                          weight_format(a.dtype)};
          cpu::pack_weight(c, cpu::as_words(pointer(out)) + group * out.stride(0), matrix, k, n);
        }
      },
};

// Undoes pack_weight or pack_words. It accepts panels of any width, as a file may come from another CPU.

TAPER_OP(unpack_words, "taper::unpack_words(Tensor packed, int[] shape, ScalarType dtype) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        check_rank(a.packed, 4, 4);
        const Tensor words = unpacked(a.packed, shape_in_words(a.shape, a.dtype)).movedim(1, -1);
        return words.flatten()
            .contiguous()
            .view(a.dtype)
            .view(words.shape().slice(0, words.dim() - 1) + Shape{-1})
            .narrow(-1, 0, a.shape[1])
            .movedim(-1, 1);
      },
};

// Multiplies an input of floats by a weight of `weight_dtype`, which may have a scale for each output
// channel. The dtype uint8 stands for the 4-bit values of dequantize_int4, whose scales are packed in
// `group_scales`. With `round_input`, the kernel may round the input to the weight's dtype.

TAPER_OP(low_precision_matmul,
         "taper::low_precision_matmul(Tensor input, Tensor packed, int[] weight_shape, Tensor? bias=None, "
         "Tensor[] operands=[], FusedProgram epilogue={}, ConvParams conv={}, Tensor? scales=None, "
         "ScalarType weight_dtype, Tensor? group_scales=None, bool round_input=False) -> Tensor"){
  .tags = Tag::writes_strided | Tag::no_gradient,
  .meta =
      [](const Args& a) {
        shape_in_words(a.weight_shape, a.weight_dtype);
        const bool has_nibbles = a.weight_dtype == DType::uint8;
        check(fits_float32(a.input.dtype()) && (is_half(a.weight_dtype) || a.weight_dtype == DType::int8 ||
                                                (has_nibbles && is_linear(a) && !a.scales.defined())),
              "{} cannot be multiplied by packed {}", a.input.dtype(), a.weight_dtype);
        check(a.weight_shape[1] % (has_nibbles ? kInt4Group : values_per_word(a.weight_dtype)) == 0,
              "a weight of shape {} does not fill its words", a.weight_shape);
        check_packed_words(a.packed, stored_shape(a), a.weight_dtype, a.conv.groups);
        if (has_nibbles)
          check_packed_words(a.group_scales, group_scales_shape(a.weight_shape), DType::bfloat16, 1);
        return low_precision_spec(a, a.input.dtype());
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const DType dtype = a.weight_dtype;
        if (dtype == DType::bfloat16 && (a.round_input || a.input.dtype() == dtype) &&
            cpu::kernels().default_micro_kernel(cpu::NumberFormat::bfloat16))
          return multiply_words(c, a, out, pad_to_words(c, a.input, channel_dim(a), a.conv.groups, dtype));
        cpu::PackedWeight weight = scaled_weight(a, dtype);
        if (dtype == DType::uint8) weight.group_scales = cpu::as_words(pointer(a.group_scales));
        const EpilogueArgs epilogue{a.bias, a.operands, a.epilogue};
        if (is_linear(a)) return run_linear(c, out, a.input, weight, epilogue);
        as_matrices(c, out, 1, epilogue, [&](const cpu::ResultMatrix& result) {
          cpu::convolve(c, low_precision_plan(a), result, channels_innermost(a.input), weight);
        });
      },
  .ref =
      [](const Args& a) {
        Tensor weight = unpack_words(a.packed, stored_shape(a), a.weight_dtype);
        if (a.weight_dtype == DType::uint8)
          weight = dequantize_int4(
              weight, unpack_words(a.group_scales, group_scales_shape(a.weight_shape), DType::bfloat16),
              DType::float32);
        return after_epilogue(unfused_matmul(a, upcast_half(a.input), weight.to(DType::float32)), a.operands,
                              a.epilogue)
            .to(a.input.dtype());
      },
  .flops = [](const Args& a) { return low_precision_flops(a); },
};

// Multiplies an input of bytes by an int8 weight. The input has one scale and zero point, or in a linear
// layer one for each row. `weight_sums` has the sum of each output channel's weights, which corrects for the
// zero point. The `residual` of unsigned bytes is added before the epilogue. The result is uint8 if there are
// `output_params`, and otherwise float32.

TAPER_OP(quantized_matmul,
         "taper::quantized_matmul(Tensor input, Tensor packed, int[] weight_shape, Tensor? bias=None, "
         "Tensor[] operands=[], FusedProgram epilogue={}, ConvParams conv={}, Tensor scales, Tensor "
         "weight_sums, Tensor input_scale, Tensor input_zero_point, Tensor? residual=None, QuantParams? "
         "residual_params=None, QuantParams? output_params=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta =
      [](const Args& a) {
        check(is_byte(a.input.dtype()), "expected int8 or uint8, not {}", a.input.dtype());
        check_packed_words(a.packed, a.weight_shape, DType::int8, a.conv.groups);
        check_per_channel(a.weight_sums, DType::int32, a.weight_shape[0]);
        Spec spec = low_precision_spec(a, a.output_params ? DType::uint8 : DType::float32);
        const int64_t count = a.input_scale.numel();
        check(count == a.input_zero_point.numel() &&
                  (count == 1 || (is_linear(a) && count == a.input.numel() / a.weight_shape[1])),
              "an input of shape {} cannot have {} scales and {} zero points", a.input.shape(), count,
              a.input_zero_point.numel());
        check(!a.residual.defined() || (a.residual.dtype() == DType::uint8 && a.residual_params),
              "the residual must be uint8, and have its quantization parameters");
        if (a.residual.defined()) broadcast_strides(a.residual, spec.shape);
        return spec;
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const bool is_signed = a.input.dtype() == DType::int8;
        const Tensor input = pad_to_words(c, a.input, channel_dim(a), a.conv.groups, a.input.dtype());
        for (uint8_t& byte : std::span(pointer<uint8_t>(input), is_signed ? input.numel() : 0)) byte ^= 0x80;
        const Tensor scales = as_dense(a.input_scale, DType::float32);
        const Tensor zeros = as_dense(
            is_signed ? a.input_zero_point.to(DType::int32) + 128 : a.input_zero_point, DType::int32);
        check(is_linear(a) || (*pointer<int32_t>(zeros) >= 0 && *pointer<int32_t>(zeros) <= 255),
              "the zero point lies outside {}", a.input.dtype());
        const Shape order = order_with_last(out.dim(), channel_dim(a));
        const Tensor residual =
            a.residual.defined() ? as_dense(a.residual.expand(out.shape()), DType::uint8, order) : Tensor();
        const int64_t n = a.weight_shape[0];
        const QuantParams residual_params = a.residual_params.value_or(QuantParams());
        const cpu::QuantizedEpilogue quantized{
          .column_sums = pointer<int32_t>(a.weight_sums),
          .input_scales = pointer<float>(scales),
          .input_zeros = pointer<int32_t>(zeros),
          .per_row = scales.numel() > 1,
          .residual = pointer<uint8_t>(residual),
          .residual_stride = n,
          .residual_scale = static_cast<float>(residual_params.scale),
          .residual_zero = residual_params.zero_point,
          .out = a.output_params ? pointer<uint8_t>(out) : nullptr,
          .out_stride = n,
          .quantizer = a.output_params ? quantizer_of(*a.output_params) : cpu::Quantizer()};
        multiply_words(c, a, out, input, &quantized);
      },
  .ref =
      [](const Args& a) {
        const Shape each =
            a.input_scale.numel() == 1 ? Shape() : a.input.shape().slice(0, a.input.dim() - 1) + Shape{1};
        const Tensor input = dequantize_bytes(a.input, a.input_scale.reshape(each),
                                              a.input_zero_point.reshape(each), DType::float32);
        Tensor result =
            unfused_matmul(a, input, unpack_words(a.packed, a.weight_shape, DType::int8).to(DType::float32));
        if (a.residual.defined() && a.residual_params) {
          const QuantParams& params = *a.residual_params;
          result = result + (a.residual.to(DType::float32) - params.zero_point) * params.scale;
        }
        result = after_epilogue(result, a.operands, a.epilogue);
        if (!a.output_params) return result;
        const QuantParams& params = *a.output_params;
        return quantize_per_tensor(result, params.scale, params.zero_point, params.quant_min,
                                   params.quant_max, DType::uint8);
      },
  .flops = [](const Args& a) { return low_precision_flops(a); },
};

}  // namespace taper::detail
