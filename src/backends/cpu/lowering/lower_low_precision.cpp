// Gives the matmuls whose weights have 16 bits or fewer the kernels for those dtypes. The passes before this
// one treat all packed matmuls alike.
//
// If the weight is int8 and the input is dequantized from bytes, the matmul becomes a quantized_matmul, which
// multiplies integers. It also takes in a residual of bytes, and the quantization of its result. Any other
// becomes a low_precision_matmul, whose input stays in floating point, unless it takes in a
// fake_quantize_groups.
#include <taper/ops.h>

#include "backends/cpu/kernels/convolution/convolution.h"
#include "backends/cpu/lowering/cpu_passes.h"
#include "backends/cpu/lowering/packed_forms.h"
#include "backends/cpu/lowering/packed_matmuls.h"
#include "compiler/node_kinds.h"

namespace taper::detail {
namespace {

// A longer sum of terms of 255 * 128 could overflow an int32.
constexpr int64_t kMaxIntegerTerms = 65536;

bool fits_uint8(double value) { return value >= 0 && value <= 255; }

// The kernel takes one scale and zero point for the whole input, or in a linear layer one for each row.
bool has_supported_scales(const Sizes& sizes, const nodes::dequantize_bytes& source,
                          const PackedMatmul& matmul) {
  const Tensor& bytes = source.self;
  const auto is_single = [](const Tensor& t) { return t.numel() == 1 && has_static_shape(t); };
  const auto is_per_row = [&](const Tensor& t) {
    return matmul.is_linear() && t.dim() > 0 && t.dim() == bytes.dim() && t.size(-1) == 1 &&
           sizes.is_fixed(t, -1) && sizes.are_equal(bytes, -1, matmul.input, -1) && sizes.spans(t, bytes, 1);
  };
  return (source.scale.dim() == 0 && source.zero.dim() == 0) ||
         (is_single(source.scale) && is_single(source.zero)) ||
         (is_per_row(source.scale) && is_per_row(source.zero));
}

const Node* producer_before_reshapes(Rewriter& rewriter, const Tensor& t) {
  const Node* node = rewriter.producer(t);
  while (calls<nodes::view, nodes::reshape>(node)) node = rewriter.producer(self_tensor(*node));
  return node;
}

// If a reshape makes `input`, this adds the same reshape of `source`.
Tensor reshaped_like(Rewriter& rewriter, const Tensor& source, const Tensor& input) {
  const Node* const producer = rewriter.producer(input);
  const std::optional<Reshape> reshape = match_reshape(producer);
  if (!reshape) return source;
  Node node = *producer;
  set_call(node, nodes::reshape{.self = source, .shape = reshape->sizes});
  Tensor result = add_tensor_like(rewriter.graph(), input, input.shape(), source.dtype());
  node.outputs = {result};
  rewriter.add(std::move(node));
  return result;
}

// Returns the dequantization that makes the matmul's input, if the kernel can take its arguments instead. If
// reshapes lie between the two, this adds a reshape of the bytes.
std::optional<nodes::dequantize_bytes> take_quantized_input(Rewriter& rewriter, const PackedMatmul& matmul) {
  std::optional<nodes::dequantize_bytes> source =
      match<nodes::dequantize_bytes>(producer_before_reshapes(rewriter, matmul.input));
  if (!source || !source->zero.defined() || !is_integral(source->zero.dtype()) ||
      !has_supported_scales(rewriter.sizes(), *source, matmul))
    return std::nullopt;
  // The kernel makes signed bytes unsigned, and pads a convolution with the zero point, so that must be a
  // byte.
  const int sign_offset = source->self.dtype() == DType::int8 ? 128 : 0;
  if (!fits_uint8(as_number(source->zero).value_or(0) + sign_offset)) return std::nullopt;

  if (is_constant(source->scale)) source->scale = source->scale.to(DType::float32);
  source->self = reshaped_like(rewriter, source->self, matmul.input);
  return source;
}

// Returns the rounding in groups that makes the matmul's input, if the kernel can do it instead. If reshapes
// lie between the two, this adds a reshape of the floats.
std::optional<nodes::fake_quantize_groups> take_input_groups(Rewriter& rewriter, const PackedMatmul& matmul) {
  std::optional<nodes::fake_quantize_groups> source =
      match<nodes::fake_quantize_groups>(producer_before_reshapes(rewriter, matmul.input));
  if (!source || !matmul.is_linear() || !is_constant(source->factors) || !is_static(source->self, -1) ||
      source->self.size(-1) != matmul.weight_shape[1] || rewriter.aliases().may_change(source->self) ||
      rewriter.aliases().may_change(matmul.input))
    return std::nullopt;

  if (source->factors.defined()) source->factors = source->factors.to(DType::float32).contiguous();
  source->self = reshaped_like(rewriter, source->self, matmul.input);
  return source;
}

// If the epilogue only adds its one operand and perhaps clamps the sum, returns what is left without the sum.
std::optional<FusedProgram> without_residual_sum(const FusedProgram& epilogue) {
  const auto instructions = epilogue.instructions();
  if (instructions.empty() || instructions.size() > 2 || !instructions[0].is_sum_of(0, 1))
    return std::nullopt;
  FusedProgram rest;
  if (instructions.size() == 1) return rest;
  const FusedProgram::Instruction& clamp = instructions[1];
  const int64_t sum = epilogue.input_count();
  if (clamp.op != PointwiseOp::clamp || clamp.operands[0] != sum) return std::nullopt;
  rest.append(PointwiseOp::clamp, {0}, clamp.p, clamp.q);
  return rest;
}

// If the epilogue adds a tensor that is dequantized from bytes, has the kernel read those bytes.
void take_quantized_residual(Rewriter& rewriter, nodes::quantized_matmul& matmul, const Tensor& result) {
  if (matmul.operands.size() != 1) return;
  const auto source = match<nodes::dequantize_bytes>(rewriter.producer(matmul.operands[0]));
  if (!source || source->self.dtype() != DType::uint8 || !source->zero.defined()) return;
  const std::optional<double> scale = as_number(source->scale);
  const std::optional<double> zero = as_number(source->zero);
  if (!scale || !zero || !fits_uint8(*zero) || *zero != static_cast<uint8_t>(*zero)) return;
  const std::optional<FusedProgram> rest = without_residual_sum(matmul.epilogue);
  if (!rest || !rewriter.sizes().spans(matmul.operands[0], result)) return;
  matmul.residual = source->self;
  matmul.residual_params = QuantParams{.scale = *scale, .zero_point = static_cast<uint8_t>(*zero)};
  matmul.operands = {};
  matmul.epilogue = *rest;
}

// Returns the parameters of a quantization, if the kernel can apply them to its result.
std::optional<QuantParams> output_params_of(const nodes::quantize_per_tensor& quantize) {
  if (quantize.dtype != DType::uint8 ||
      !are_constant(quantize.scale, quantize.zero_point, quantize.quant_min, quantize.quant_max))
    return std::nullopt;
  for (const Size level : {quantize.zero_point, quantize.quant_min, quantize.quant_max}) {
    if (!fits_uint8(static_cast<double>(level.value()))) return std::nullopt;
  }
  const QuantParams params{.scale = quantize.scale.value(),
                           .zero_point = static_cast<uint8_t>(quantize.zero_point.value()),
                           .quant_min = static_cast<uint8_t>(quantize.quant_min.value()),
                           .quant_max = static_cast<uint8_t>(quantize.quant_max.value())};
  // The kernel multiplies by the scale's reciprocal in float32.
  const bool has_safe_scale = params.scale > 1e-20 && params.scale < 1e20;
  if (!has_safe_scale || params.quant_min > params.quant_max) return std::nullopt;
  return params;
}

// Moves a quantization into the quantized_matmul whose result it reads.
bool fuse_output_quantization(Rewriter& rewriter, const Node& node,
                              const nodes::quantize_per_tensor& quantize) {
  const Node* producer = rewriter.sole_producer(quantize.input);
  auto matmul = match<nodes::quantized_matmul>(producer);
  if (!matmul || matmul->output_params) return false;
  matmul->output_params = output_params_of(quantize);
  if (!matmul->output_params) return false;
  Node moved = *producer;
  set_call(moved, *matmul);
  moved.outputs = node.outputs;
  rewriter.add(std::move(moved));
  return true;
}

Tensor channel_scales_of(const nodes::pack_weight& packing) {
  return packing.scale.defined() ? packing.scale.contiguous() : Tensor();
}

bool has_bfloat16_kernel() { return cpu::kernels().default_micro_kernel(cpu::NumberFormat::bfloat16); }

// If another such matmul makes the input for this one alone, has that one round it. No result changes, and
// the tensor between the two takes half the memory.
void take_rounded_input(Rewriter& rewriter, nodes::low_precision_matmul& matmul) {
  const Node* producer = rewriter.sole_producer(matmul.input);
  auto source = match<nodes::low_precision_matmul>(producer);
  if (!source || !source->round_input.value() || matmul.input.dtype() != DType::float32) return;
  source->dtype = DType::bfloat16;
  Node moved = *producer;
  set_call(moved, *source);
  matmul.input = add_retyped(rewriter.graph(), matmul.input, DType::bfloat16);
  matmul.dtype = DType::float32;
  moved.outputs = {matmul.input};
  rewriter.add(std::move(moved));
}

// A `dtype` of uint8 stands for 4-bit values. If it differs from the weight's own, the weight is rounded to
// it.
void use_low_precision_matmul(Rewriter& rewriter, Node& node, const PackedMatmul& matmul,
                              const nodes::pack_weight& packing, DType dtype) {
  const auto groups = itemsize(dtype) == 1 ? take_input_groups(rewriter, matmul) : std::nullopt;
  // Only the integer kernel reads uneven levels. Without it, the weight is packed as floats.
  if (packing.uneven.value() && !groups) return;
  nodes::low_precision_matmul lowered{
    .input = matmul.input,
    .packed = add_word_packing(rewriter, packing.weights, dtype, packing.groups),
    .weight_shape = matmul.weight_shape,
    .bias = matmul.bias,
    .operands = matmul.operands,
    .epilogue = matmul.epilogue,
    .conv = matmul.conv.value_or(ConvParams()),
    .weight_dtype = dtype,
    .round_input = dtype != packing.weights[0].dtype()};
  if (dtype == DType::uint8)
    lowered.group_scales = add_word_packing(rewriter, {packing.scale}, DType::bfloat16, packing.groups);
  else
    lowered.scales = channel_scales_of(packing);
  if (groups) {
    lowered.input = groups->self;
    lowered.quantize_input = true;
    lowered.input_factors = groups->factors;
    lowered.uneven = packing.uneven;
  }
  if (lowered.round_input.value() && has_bfloat16_kernel()) take_rounded_input(rewriter, lowered);
  set_call(node, lowered);
}

void use_quantized_matmul(Rewriter& rewriter, Node& node, const PackedMatmul& matmul,
                          const nodes::pack_weight& packing, const nodes::dequantize_bytes& input) {
  TensorList weight_sums;
  constexpr int64_t kRowsAtOnce = 1024;  // So the temporary tensors stay small.
  for (const Tensor& weight : packing.weights) {
    for (int64_t row = 0; row < weight.size(0); row += kRowsAtOnce) {
      const Tensor rows = readable_rows(weight.slice(0, row, row + kRowsAtOnce));
      weight_sums.push_back(sum(rows.flatten(1), {1}, false, DType::int32));
    }
  }
  nodes::quantized_matmul lowered{
    .input = input.self,
    .packed = add_word_packing(rewriter, packing.weights, DType::int8, packing.groups),
    .weight_shape = matmul.weight_shape,
    .bias = matmul.bias,
    .operands = matmul.operands,
    .epilogue = matmul.epilogue,
    .conv = matmul.conv.value_or(ConvParams()),
    .scales = channel_scales_of(packing),
    .weight_sums = cat(weight_sums),
    .input_scale = input.scale,
    .input_zero_point = input.zero};
  const Tensor result = node.result();
  take_quantized_residual(rewriter, lowered, result);
  set_call(node, lowered);
  if (result.dtype() == DType::float32) return;

  // The kernel gives float32, so a 16-bit result needs a cast after it.
  const Tensor floats = add_tensor_like(rewriter.graph(), result, result.shape(), DType::float32);
  Node before_cast = node;
  before_cast.outputs = {floats};
  rewriter.add(std::move(before_cast));
  set_call(node, nodes::_to_copy{.self = floats, .dtype = result.dtype()});
}

void round_expansion(Rewriter& rewriter, Node& node, nodes::expanded_depthwise fused,
                     const nodes::pack_weight& packing) {
  // With fewer inputs, the multiplications take less time than rounding the input does.
  constexpr int64_t kMinInputs = 16;
  if (packing.weights[0].dtype() != DType::float32 || !are_constant(packing.weights, fused.expansion_bias) ||
      fused.input.size(1) < kMinInputs || !has_bfloat16_kernel())
    return;
  fused.expansion_packed = add_word_packing(rewriter, packing.weights, DType::bfloat16, 1);
  fused.round_input = true;
  fused.expansion_scales = channel_scales_of(packing);
  set_call(node, fused);
}

void choose_matmul_kernel(Rewriter& rewriter, Node& node, const PackedMatmul& matmul,
                          const nodes::pack_weight& packing, bool round) {
  DType dtype = packing.weights[0].dtype();
  const Shape& shape = matmul.weight_shape;
  if (round && !node.is_exact && dtype == DType::float32 &&
      !cpu::has_narrow_groups(shape, packing.groups.value()))
    dtype = DType::bfloat16;
  if (itemsize(dtype) > 2 || !are_constant(packing.weights, matmul.bias) ||
      cpu::is_depthwise(shape, packing.groups.value()))
    return;
  if (dtype == DType::int8 && product(shape) / shape[0] <= kMaxIntegerTerms) {
    if (const auto input = take_quantized_input(rewriter, matmul))
      return use_quantized_matmul(rewriter, node, matmul, packing, *input);
  }
  // These kernels read the input channels in whole 32-bit words. An input that is rounded can be padded too,
  // which does not pay for an image's few channels.
  const bool pads = dtype != packing.weights[0].dtype() && has_bfloat16_kernel() && shape[1] > 16;
  if (pads || shape[1] * itemsize(dtype) % 4 == 0)
    use_low_precision_matmul(rewriter, node, matmul, packing, dtype);
}

}  // namespace

void lower_low_precision(Graph& graph, bool round) {
  const Packings packings(graph);
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    if (const auto quantize = match<nodes::quantize_per_tensor>(node))
      return fuse_output_quantization(rewriter, node, *quantize);
    if (auto attention = match<nodes::attention>(node); attention && round && !node.is_exact) {
      attention->may_round = true;
      set_call(node, *attention);
    }
    if (const auto fused = match<nodes::expanded_depthwise>(node); fused && round && !node.is_exact) {
      if (const nodes::pack_weight* packing = packings.find(fused->expansion_packed))
        round_expansion(rewriter, node, *fused, *packing);
    }
    if (const std::optional<PackedMatmul> matmul = match_packed_matmul(&node)) {
      if (const nodes::pack_weight* packing = packings.find(matmul->packed))
        choose_matmul_kernel(rewriter, node, *matmul, *packing, round);
    }
    return false;
  });
}

}  // namespace taper::detail
