// The mappings that give QuantizeLinear and DequantizeLinear, from which runtimes make integer products.
#include "base/scoped.h"
#include "core/fused/quant_params.h"
#include "formats/onnx/mapping.h"

namespace taper::detail::onnx {
namespace {

Name quantized(const op_quantize_per_tensor::Args& a) {
  const int64_t lowest = a.dtype == DType::int8 ? -128 : 0;
  require(itemsize(a.dtype) == 1 && a.zero_point >= lowest && a.zero_point <= lowest + 255);
  const Names inputs{cast(a.input, DType::float32), cast(Scalar(a.scale), DType::float32),
                     cast(Scalar(a.zero_point), a.dtype)};
  Name levels = node("QuantizeLinear", inputs, {}, a.dtype);
  if (a.quant_min == lowest && a.quant_max == lowest + 255) return levels;
  return node("Clip", {levels, cast(Scalar(a.quant_min), a.dtype), cast(Scalar(a.quant_max), a.dtype)});
}

Tensor as_rows(const Tensor& t) { return t.reshape({-1, size_of(t, -1)}); }

Names quantized_rows(const op_quantize_rows::Args& a) {
  const Tensor x = a.self.to(DType::float32);
  const Tensor low = clamp_max(amin(x, -1, true), 0);
  const Tensor scale =
      clamp_min(clamp_min(amax(x, -1, true), 0) / 255 - low / 255, std::numeric_limits<float>::min());
  const Tensor zero = round(-low / scale).to(DType::int32);
  const Name levels =
      node("QuantizeLinear", {as_rows(x), scale.flatten(), cast(zero.flatten(), DType::uint8)}, {{"axis", 0}},
           DType::uint8);
  return {reshaped(levels, shape_of(x)), scale, zero};
}

// Whether ONNX can hold it in the type of the levels. One that a run computes is taken to fit.
bool suits_levels(const Tensor& zero, DType dtype) {
  const Tensor known = builder().value_of(zero);
  const DispatchGuard no_mode(dispatch_state().with_mode(nullptr));
  return known.defined() ? equal(known.to(dtype).to(DType::float64), known.to(DType::float64))
                         : is_integral(zero.dtype());
}

// ONNX Runtime's option for CPUs without VNNI rewrites a weight's zero point, so each needs one of its own.
Name zeros_for(const Tensor& levels, const Tensor& scale, bool is_one) {
  if (!builder().value_of(levels).defined() || scale.impl_().dynamic_dims != 0) return {};
  const std::string name = builder().claim(Name(levels).text + "_zero");
  const DispatchGuard no_mode(dispatch_state().with_mode(nullptr));
  return builder().constant(zeros(is_one ? Shape() : Shape{scale.numel()}, levels.dtype()), name);
}

Name dequantized(const op_dequantize_bytes::Args& a) {
  Shape axes;  // Along which the scale differs.
  for (int64_t d = 0; d < a.scale.dim(); ++d) {
    if (!is_fixed(a.scale, d) || a.scale.size(d) != 1) axes.push_back(a.self.dim() - a.scale.dim() + d);
  }
  // ONNX Runtime fuses a product with the dequantization of its input, as if that had one scale.
  const bool is_weight = builder().value_of(a.self).defined();
  if (axes.size() > (is_weight ? 1 : 0) ||
      (a.zero.defined() && (a.zero.numel() != a.scale.numel() || !suits_levels(a.zero, a.self.dtype())))) {
    const Tensor levels = a.self.to(DType::float32);
    return (a.zero.defined() ? levels - a.zero.to(DType::float32) : levels) * a.scale.to(DType::float32);
  }
  const auto listed = [&](const Tensor& t, DType dtype) {
    return cast(t.reshape(axes.empty() ? Shape() : Shape{-1}), dtype);
  };
  const Names inputs{
    a.self, listed(a.scale, DType::float32),
    a.zero.defined() ? listed(a.zero, a.self.dtype()) : zeros_for(a.self, a.scale, axes.empty())};
  return node("DequantizeLinear", inputs, {{"axis", axes.empty() ? 0 : axes[0]}}, DType::float32);
}

Name dequantized_nibbles(const op_dequantize_int4::Args& a) {
  const Tensor bytes = builder().value_of(a.self);
  require(bytes.defined());
  const Name nibbles(builder().claim(Name(a.self).text + ".int4"), DType::int8);
  builder().add_initializer({nibbles.text, bytes, true});
  return node("DequantizeLinear", {nibbles, a.scales}, {{"axis", 1}, {"block_size", kInt4Group}},
              DType::float32);
}

constexpr Mapping kQuantization[] = {
  rule<op_quantize_per_tensor>([](const auto& a) { return quantized(a); }),
  rule<op_quantize_rows>([](const auto& a) { return quantized_rows(a); }),
  rule<op_dequantize_bytes>([](const auto& a) { return dequantized(a); }),
  rule<op_dequantize_int4>([](const auto& a) { return dequantized_nibbles(a); }),
};

}  // namespace

std::span<const Mapping> quantization_mappings() { return kQuantization; }

}  // namespace taper::detail::onnx
