// Linear layers and convolutions whose packed weights have 16, 8 or 4 bits. Such a weight is packed in 32-bit
// words, each of which holds several input channels, and is stored as a float32 tensor. If `weight_shape` has
// two dimensions, the operator is a linear layer and `conv` is the default.
#include "backends/cpu/kernels/matmul/group_matmul.h"
#include "ops/fused/fused_program.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"
#include "ops/support/words.h"

namespace taper::detail {
namespace {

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
                    const cpu::QuantizedEpilogue* quantized, bool rounds_result = false) {
  const int64_t dim = channel_dim(a);
  const int64_t depth = input.shape()[dim] / values_per_word(input.dtype());
  const cpu::NumberFormat format = quantized ? cpu::NumberFormat::uint8 : cpu::NumberFormat::bfloat16;
  const cpu::PackedWeight weight = scaled_weight(a, quantized ? DType::int8 : DType::bfloat16);
  as_matrices(c, out, dim, {a.bias, a.operands, a.epilogue, quantized, rounds_result},
              [&](const cpu::ResultMatrix& result) {
                if (is_linear(a)) {
                  const cpu::LeftMatrix rows{cpu::as_words(pointer(input)), depth, format};
                  return cpu::gemm(
                      c, {out.numel() / a.weight_shape[0], a.weight_shape[0], depth},
                      cpu::GemmOperands{rows, weight, result.data, result.stride, &result.epilogue});
                }
                cpu::Convolution plan = low_precision_plan(a);
                plan.in_channels = depth;
                plan.input_format = format;
                if (quantized)
                  plan.padding_word = cpu::Word{static_cast<uint32_t>(*quantized->input_zeros) * 0x01010101U};
                cpu::convolve(c, plan, result, image_of_words(input), weight);
              });
}

template <class Args>
int64_t low_precision_flops(const Args& a) {
  return 2 * product(result_shape(a)) * product(a.weight_shape.slice(1, a.weight_shape.size()));
}

// Whether both operands go to the bfloat16 micro-kernel. Otherwise the weight is widened to float32.
bool multiplies_bfloat16(const op_low_precision_matmul::Args& a) {
  return a.weight_dtype == DType::bfloat16 && (a.round_input || a.input.dtype() == DType::bfloat16) &&
         cpu::kernels().default_micro_kernel(cpu::NumberFormat::bfloat16);
}

void check_input_groups(const op_low_precision_matmul::Args& a) {
  check(a.quantize_input || (!a.uneven && !a.input_factors.defined()),
        "uneven levels and factors need an input that is quantized");
  if (!a.quantize_input) return;
  check(is_linear(a) && is_byte(a.weight_dtype) && a.weight_shape[1] % kInt4Group == 0,
        "only a linear layer with an integer weight and groups of {} inputs can quantize them", kInt4Group);
  check_per_channel(a.input_factors, DType::float32, a.weight_shape[1]);
}

void multiply_input_groups(const Context& c, const op_low_precision_matmul::Args& a, const Tensor& out,
                           const cpu::PackedWeight& weight) {
  const Tensor input = as_dense(a.input, DType::float32);
  const cpu::GroupMatmul matmul{.m = input.numel() / a.weight_shape[1],
                                .n = a.weight_shape[0],
                                .k = a.weight_shape[1],
                                .a = pointer<float>(input),
                                .factors = pointer<float>(a.input_factors),
                                .b = weight,
                                .levels = &int4_levels(a.uneven)};
  as_matrices(c, out, out.dim() - 1, {a.bias, a.operands, a.epilogue},
              [&](const cpu::ResultMatrix& result) { cpu::multiply_groups(c, matmul, result); });
}

// A single row that has its own scale counts too, so that it rounds as it would among others.
bool has_row_scales(const op_quantized_matmul::Args& a) {
  const int64_t count = a.input_scale.numel();
  return count > 1 || (is_linear(a) && a.input_scale.dim() > 1 && a.input.numel() == a.weight_shape[1]);
}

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
// `group_scales`. With `round_input`, the kernel may round the input to the weight's dtype. The result has
// the input's dtype unless `dtype` gives another, in which case subnormal results may become 0.
//
// With `quantize_input`, the input goes through fake_quantize_groups with `input_factors`, and the kernel
// multiplies integers.

TAPER_OP(low_precision_matmul,
         "taper::low_precision_matmul(Tensor input, Tensor packed, int[] weight_shape, Tensor? bias=None, "
         "Tensor[] operands=[], FusedProgram epilogue={}, ConvParams conv={}, Tensor? scales=None, "
         "ScalarType weight_dtype, Tensor? group_scales=None, bool round_input=False, ScalarType? "
         "dtype=None, bool quantize_input=False, Tensor? input_factors=None, bool uneven=False) -> Tensor"){
  .tags = Tag::writes_strided | Tag::no_gradient,
  .meta =
      [](const Args& a) {
        shape_in_words(a.weight_shape, a.weight_dtype);
        const bool has_nibbles = a.weight_dtype == DType::uint8;
        check(fits_float32(a.input.dtype()) && (is_half(a.weight_dtype) || a.weight_dtype == DType::int8 ||
                                                (has_nibbles && is_linear(a) && !a.scales.defined())),
              "{} cannot be multiplied by packed {}", a.input.dtype(), a.weight_dtype);
        check(fits_float32(a.dtype.value_or(DType::float32)), "the result must be a float");
        check(multiplies_bfloat16(a) ||
                  a.weight_shape[1] % (has_nibbles ? kInt4Group : values_per_word(a.weight_dtype)) == 0,
              "a weight of shape {} does not fill its words", a.weight_shape);
        check_packed_words(a.packed, stored_shape(a.weight_shape, a.weight_dtype), a.weight_dtype,
                           a.conv.groups);
        if (has_nibbles)
          check_packed_words(a.group_scales, group_scales_shape(a.weight_shape), DType::bfloat16, 1);
        check_input_groups(a);
        return low_precision_spec(a, a.dtype.value_or(a.input.dtype()));
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const DType dtype = a.weight_dtype;
        if (multiplies_bfloat16(a)) {
          const int64_t dim = channel_dim(a);
          const bool rounds_result = a.dtype == DType::bfloat16 &&
                                     a.weight_shape[0] / a.conv.groups % 2 == 0 &&
                                     is_word_aligned_matrix(out, dim);
          const Tensor input = pad_to_words(c, a.input, dim, a.conv.groups, dtype);
          return multiply_words(c, a, out, input, nullptr, rounds_result);
        }
        cpu::PackedWeight weight = scaled_weight(a, dtype);
        if (dtype == DType::uint8) weight.group_scales = cpu::as_words(pointer(a.group_scales));
        if (a.quantize_input) return multiply_input_groups(c, a, out, weight);
        const EpilogueArgs epilogue{a.bias, a.operands, a.epilogue};
        if (is_linear(a)) return run_linear(c, out, a.input, weight, epilogue);
        as_matrices(c, out, 1, epilogue, [&](const cpu::ResultMatrix& result) {
          cpu::convolve(c, low_precision_plan(a), result, channels_innermost(a.input), weight);
        });
      },
  .ref =
      [](const Args& a) {
        const Tensor weight =
            unpack_weight(a.packed, a.weight_shape, a.weight_dtype, a.group_scales, a.uneven);
        Tensor input = upcast_half(a.input);
        if (a.quantize_input) input = fake_quantize_groups(input, a.input_factors);
        return after_epilogue(unfused_matmul(a, input, weight), a.operands, a.epilogue)
            .to(a.dtype.value_or(a.input.dtype()));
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
          .per_row = has_row_scales(a),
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
