// The mappings that give QuantizeLinear and DequantizeLinear, from which runtimes make integer matmuls.
#include "base/scoped.h"
#include "core/fused/quant_params.h"
#include "formats/onnx/export/mapping.h"

namespace taper::detail::onnx {
namespace {

OnnxValue lower_quantize(const op_quantize_per_tensor::Args& a) {
  const int64_t lowest = a.dtype == DType::int8 ? -128 : 0;
  require(itemsize(a.dtype) == 1 && a.zero_point >= lowest && a.zero_point <= lowest + 255);
  const OnnxValues inputs{cast(a.input, DType::float32), cast(Scalar(a.scale), DType::float32),
                          cast(Scalar(a.zero_point), a.dtype)};
  OnnxValue levels = emit("QuantizeLinear", inputs, {}, a.dtype);
  if (a.quant_min == lowest && a.quant_max == lowest + 255) return levels;
  return emit("Clip", {levels, cast(Scalar(a.quant_min), a.dtype), cast(Scalar(a.quant_max), a.dtype)});
}

Tensor as_rows(const Tensor& t) { return t.reshape({-1, size_of(t, -1)}); }

// Dynamic quantization to uint8. Returns the quantized values, and each row's scale and zero point.
OnnxValues lower_quantize_rows(const op_quantize_rows::Args& a) {
  const Tensor x = a.self.to(DType::float32);
  const Tensor low = clamp_max(amin(x, -1, true), 0);
  const Tensor scale =
      clamp_min(clamp_min(amax(x, -1, true), 0) / 255 - low / 255, std::numeric_limits<float>::min());
  const Tensor zero = round(-low / scale).to(DType::int32);
  const OnnxValue levels =
      emit("QuantizeLinear", {as_rows(x), scale.flatten(), cast(zero.flatten(), DType::uint8)}, {{"axis", 0}},
           DType::uint8);
  return {reshaped(levels, shape_of(x)), scale, zero};
}

// Whether a zero point fits the dtype of the quantized values, as ONNX requires. An integer zero point that
// is computed in a run is taken to fit.
bool zero_point_fits(const Tensor& zero, DType dtype) {
  const Tensor known = builder().value_of(zero);
  const DispatchGuard no_mode(dispatch_state().with_mode(nullptr));
  return known.defined() ? equal(known.to(dtype).to(DType::float64), known.to(DType::float64))
                         : is_integral(zero.dtype());
}

// Returns a new zero point of zeros. ONNX Runtime's option for CPUs without VNNI rewrites a weight's zero
// point, so no two weights may share one.
OnnxValue new_zero_point(const Tensor& levels, const Tensor& scale, bool is_per_tensor) {
  if (!builder().value_of(levels).defined() || scale.impl_().dynamic_dims != 0) return {};
  const std::string name = builder().claim(OnnxValue(levels).text + "_zero");
  const DispatchGuard no_mode(dispatch_state().with_mode(nullptr));
  return builder().constant(zeros(is_per_tensor ? Shape() : Shape{scale.numel()}, levels.dtype()), name);
}

OnnxValue lower_dequantize(const op_dequantize_bytes::Args& a) {
  Shape axes;  // The dimensions along which the scale differs.
  for (int64_t d = 0; d < a.scale.dim(); ++d) {
    if (!is_fixed(a.scale, d) || a.scale.size(d) != 1) axes.push_back(a.self.dim() - a.scale.dim() + d);
  }
  // ONNX Runtime fuses a matmul with the dequantization of its input as if the input had one scale. Any case
  // that DequantizeLinear cannot safely express is written as arithmetic.
  const bool is_weight = builder().value_of(a.self).defined();
  if (axes.size() > (is_weight ? 1 : 0) ||
      (a.zero.defined() && (a.zero.numel() != a.scale.numel() || !zero_point_fits(a.zero, a.self.dtype())))) {
    const Tensor levels = a.self.to(DType::float32);
    return (a.zero.defined() ? levels - a.zero.to(DType::float32) : levels) * a.scale.to(DType::float32);
  }
  const auto flattened = [&](const Tensor& t, DType dtype) {
    return cast(t.reshape(axes.empty() ? Shape() : Shape{-1}), dtype);
  };
  const OnnxValues inputs{
    a.self, flattened(a.scale, DType::float32),
    a.zero.defined() ? flattened(a.zero, a.self.dtype()) : new_zero_point(a.self, a.scale, axes.empty())};
  return emit("DequantizeLinear", inputs, {{"axis", axes.empty() ? 0 : axes[0]}}, DType::float32);
}

// Returns a table with the two levels of each byte.
Tensor uneven_level_pairs() {
  const DispatchGuard no_mode(dispatch_state().with_mode(nullptr));
  Tensor table = empty({256, 2}, DType::float32);
  for (int i = 0; i < 512; ++i)
    pointer<float>(table)[i] = static_cast<float>(int4_level(int4_levels(true), i / 2 >> i % 2 * 4));
  return table;
}

// ONNX's 4-bit integers have even levels. So the file keeps the bytes, and looks their levels up.
Tensor look_up_uneven_levels(const op_dequantize_int4::Args& a) {
  const Tensor levels = embedding(uneven_level_pairs(), a.self.to(DType::int64));
  const Tensor groups = levels.reshape({a.scales.size(0), a.scales.size(1), kInt4Group});
  return (groups * a.scales.to(DType::float32).unsqueeze(-1)).flatten(1);
}

OnnxValue lower_dequantize_int4(const op_dequantize_int4::Args& a) {
  if (a.uneven) return look_up_uneven_levels(a);
  const Tensor bytes = builder().value_of(a.self);
  require(bytes.defined());
  const OnnxValue nibbles(builder().claim(OnnxValue(a.self).text + ".int4"), DType::int8);
  builder().add_initializer({nibbles.text, bytes, true});
  return emit("DequantizeLinear", {nibbles, a.scales}, {{"axis", 1}, {"block_size", kInt4Group}},
              DType::float32);
}

constexpr Mapping kQuantization[] = {
  rule<op_quantize_per_tensor>([](const auto& a) { return lower_quantize(a); }),
  rule<op_quantize_rows>([](const auto& a) { return lower_quantize_rows(a); }),
  rule<op_dequantize_bytes>([](const auto& a) { return lower_dequantize(a); }),
  rule<op_dequantize_int4>([](const auto& a) { return lower_dequantize_int4(a); }),
};

}  // namespace

std::span<const Mapping> quantization_mappings() { return kQuantization; }

}  // namespace taper::detail::onnx
