// Turns linear layers and convolutions into fused matmuls, and then folds into each what follows it: a
// constant scale or shift for each channel, which is what a batch norm has become, or a reshape.
#include <taper/ops.h>

#include "compiler/node_kinds.h"
#include "compiler/passes/fused_matmuls.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/quantized_weights.h"

namespace taper::detail {
namespace {

// The arguments of aten::linear, or of an aten::convolution that a fused_convolution can express.
struct PlainMatmul {
  Tensor input;
  Tensor weight;
  Tensor bias;
  std::optional<ConvParams> conv = {};
};

std::optional<PlainMatmul> match_plain_matmul(const Node& node) {
  if (const auto linear = match<nodes::linear>(node))
    return PlainMatmul{linear->input, linear->weight, linear->bias};
  const auto convolution = match<nodes::convolution>(node);
  const std::optional<ConvParams> conv = convolution ? conv_params_of(*convolution) : std::nullopt;
  if (!convolution || !conv) return std::nullopt;
  return PlainMatmul{convolution->input, convolution->weight, convolution->bias, conv};
}

// The assembly of a plain weight, or of the integers and scales that the weight is dequantized from.
nodes::assemble_weight assembly_for(const Tensor& weight, const QuantizedWeights& quantized) {
  nodes::assemble_weight assembly{.weights = {weight}, .scale = Tensor(), .dtype = weight.dtype()};
  const std::optional<QuantizedWeight> found = quantized.find(weight);
  if (!found) return assembly;
  assembly.scale = found->is_int4() ? found->scales : found->row_scales();
  if (assembly.scale.defined()) assembly.weights = {found->values};
  assembly.uneven = found->is_uneven;
  return assembly;
}

// Whether the operator's own kernel would take the call, and give the result that the graph declares.
bool has_matching_kernel(const Node& node) {
  try {
    const Values examples = examples_of(node.inputs);
    Values results;
    call_meta(*node.op, examples, results);
    const auto& result = results[0].get<Tensor>();
    return has_kernel_for(*node.op, examples) && result.shape() == node.result().shape() &&
           result.dtype() == node.result().dtype();
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return false;
  }
}

bool can_fuse(const Node& node, const PlainMatmul& matmul, bool is_quantized) {
  if (!has_one_tensor_result(node) || node.result().dtype() == DType::float64) return false;
  const bool has_constant_parameters =
      (is_quantized || is_constant(matmul.weight)) && is_constant(matmul.bias);
  // A convolution rearranges its weight on each call anyway. So even if the weight varies, the fused form
  // loses nothing, and gains a free layout and an epilogue.
  const bool weight_may_vary =
      matmul.conv && node.result().dtype() == DType::float32 && has_static_shape(matmul.weight);
  return (has_constant_parameters || weight_may_vary) && matmul.weight.numel() > 0 &&
         has_matching_kernel(node);
}

// Changes the node in place, and returns whether it did.
bool make_fused(Rewriter& rewriter, Node& node, const QuantizedWeights& quantized) {
  const std::optional<PlainMatmul> matmul = match_plain_matmul(node);
  if (!matmul) return false;
  const nodes::assemble_weight assembly = assembly_for(matmul->weight, quantized);
  if (!can_fuse(node, *matmul, /*is_quantized=*/assembly.scale.defined())) return false;

  const Tensor weight = add_weight_node(rewriter, make_node(assembly));
  Tensor bias = matmul->bias;
  if (bias.defined() && is_constant(bias)) bias = bias.to(DType::float32).contiguous();
  remember_origin(node);
  set_fused_matmul(node, {.input = matmul->input, .weight = weight, .bias = bias, .conv = matmul->conv});
  return true;
}

// input * scale + shift. Either of the two may be undefined.
struct Affine {
  Tensor input;
  Tensor scale = {};
  Tensor shift = {};
};

std::optional<Affine> match_affine(const Node& node) {
  const std::optional<PointwiseCall> call = match_pointwise(node);
  if (!call || call->operands.size() < 2) return std::nullopt;
  // In all three operations the last two operands commute.
  Tensor input = call->operands.back();
  Tensor other = call->operands[call->operands.size() - 2];
  if (is_constant(input)) std::swap(input, other);
  if (call->op == PointwiseOp::mul) return Affine{.input = input, .scale = other};
  if (call->op == PointwiseOp::add && call->p == 1) return Affine{.input = input, .shift = other};
  if (call->op == PointwiseOp::mul_add && call->p == 1)
    return Affine{.input = input, .scale = other, .shift = call->operands[0]};
  return std::nullopt;
}

// Turns `t` into a float32 vector with an element for each channel of the matmul. It returns false unless `t`
// is undefined, or a finite constant that varies only by channel.
bool make_per_channel(Tensor& t, const Node& matmul, int64_t channels) {
  if (!t.defined()) return true;
  if (!is_constant(t) || !is_per_channel(t, matmul)) return false;
  t = t.flatten().to(DType::float32).expand({channels});
  return all(isfinite(t)).item<bool>();
}

// Whether scaling the weight's rows by `scale` overflows nothing, and flushes to zero only what is too small
// to matter beside the row's largest entry.
bool can_scale_weight(const Tensor& weight, const Tensor& scale) {
  constexpr double kMinMagnitude = 0x1p-100;
  constexpr double kMaxMagnitude = 0x1p100;
  if (!is_constant(weight)) return false;
  const Shape row_dims = row_major_order(weight.dim()).slice(1, weight.dim());
  const Tensor row_peaks =
      maximum(amax(weight, row_dims).to(DType::float64), -amin(weight, row_dims).to(DType::float64));
  const auto is_in_range = [&](const Tensor& t) {
    return all((t == 0) | ((t >= kMinMagnitude) & (t <= kMaxMagnitude))).item<bool>();
  };
  return is_in_range(abs(scale)) && is_in_range(row_peaks * abs(scale));
}

// The matmul rounds its sum with the bias before the scale and the shift see it. Folding those into the bias
// skips that rounding, which matters if the bias or the shift is large. A shift alone is left to the
// epilogue.
bool can_change_bias(const Tensor& bias, const Affine& affine) {
  constexpr double kMaxMagnitude = 32;
  if (!bias.defined() || is_within(bias, 0)) return true;
  return affine.scale.defined() && is_within(bias, kMaxMagnitude) &&
         is_within(bias * affine.scale, kMaxMagnitude) &&
         (!affine.shift.defined() || is_within(affine.shift, kMaxMagnitude));
}

// Has an assemble_weight node multiply each row of its weight by `scale` too, if that is safe.
bool fold_scale_into_assembly(Node& node, const Tensor& scale) {
  // A larger scale could make terms overflow whose sum is finite.
  constexpr double kMaxScale = 1024;
  auto assembly = arguments_of<nodes::assemble_weight>(node);
  if (assembly.transposed.value() || (assembly.scale.defined() && assembly.scale.dim() != 1)) return false;
  Tensor total = scale.to(DType::float64);
  if (assembly.scale.defined()) total = assembly.scale * total;
  if (!is_within(scale, kMaxScale) || !is_within(total, kMaxScale) ||
      !can_scale_weight(assembly.weights[0], total))
    return false;
  assembly.scale = total.to(DType::float32);
  set_call(node, assembly);
  return true;
}

// Folds a constant scale and shift for each channel into the weight and the bias of the matmul before them. A
// 16-bit result is rounded too coarsely for that.
bool fold_affine(Rewriter& rewriter, const Node& node) {
  // This test is only a short cut, as matching a pointwise node costs more.
  const bool follows_matmul = std::ranges::any_of(node.inputs, [&](const Value& v) {
    return v.is<Tensor>() && is_fused_matmul(rewriter.sole_producer(v.get<Tensor>()));
  });
  std::optional<Affine> affine = follows_matmul ? match_affine(node) : std::nullopt;
  if (!affine) return false;
  const Node* producer = rewriter.sole_producer(affine->input);
  std::optional<FusedMatmul> matmul = match_fused_matmul(producer);
  if (!matmul || producer->result().shape() != node.result().shape() ||
      producer->result().dtype() != DType::float32 || node.result().dtype() != DType::float32)
    return false;
  const int64_t channels = matmul->weight.size(0);
  if (!make_per_channel(affine->scale, *producer, channels) ||
      !make_per_channel(affine->shift, *producer, channels))
    return false;
  Node* assembly = rewriter.producer(matmul->weight, nodes::assemble_weight::kOp);
  Tensor& bias = matmul->bias;
  if (!assembly || !is_constant(bias) || !can_change_bias(bias, *affine)) return false;

  if (affine->scale.defined()) {
    if (!fold_scale_into_assembly(*assembly, affine->scale)) return false;
    if (bias.defined()) bias = bias * affine->scale;
  }
  if (affine->shift.defined()) bias = bias.defined() ? bias + affine->shift : affine->shift.contiguous();
  Node moved = *producer;
  set_fused_matmul(moved, *matmul);
  moved.outputs = node.outputs;
  rewriter.add(std::move(moved));
  return true;
}

// If a reshape of a linear layer's result keeps the last dimension, this reshapes the layer's input instead.
// The layer is then next to the operators after the reshape, and can take them as its epilogue.
bool hoist_reshape(Rewriter& rewriter, const Node& node) {
  const std::optional<Reshape> reshape = match_reshape(&node);
  if (!reshape) return false;
  auto linear = match<nodes::fused_linear>(rewriter.sole_producer(reshape->input));
  SizeList sizes = reshape->sizes;
  if (!linear || sizes.empty() || node.result().dim() != sizes.size() || !is_static(node.result(), -1) ||
      node.result().size(-1) != reshape->input.size(-1))
    return false;
  sizes.back() = linear->weight.size(1);
  return rewriter.rewrite(node, [&] {
    linear->input = linear->input.reshape(sizes);
    return call_with(*linear);
  });
}

// Looks up the rows of a quantized embedding table first, and then dequantizes only those.
bool look_up_before_dequantizing(Rewriter& rewriter, const Node& node, const QuantizedWeights& quantized) {
  const auto lookup = match<nodes::index_select>(node);
  if (!lookup || !is_constant(lookup->dim) || lookup->dim.value() != 0) return false;
  const std::optional<QuantizedWeight> table = quantized.find(lookup->self);
  if (!table || table->values.dim() != 2) return false;
  const Tensor scales = table->row_scales();
  if (!scales.defined()) return false;
  return rewriter.rewrite(node, [&] {
    const Tensor row_scales = scales.unsqueeze(1).index_select(0, lookup->index);
    const Tensor rows = table->values.index_select(0, lookup->index);
    return dequantize_bytes(rows, row_scales, Tensor(), node.result().dtype());
  });
}

}  // namespace

void form_fused_matmuls(Graph& graph) {
  Rewriter rewriter(graph);
  QuantizedWeights quantized;
  rewriter.run([&](Node& node) {
    if (!node.outputs.empty() && !rewriter.aliases().is_written(node.outputs[0])) quantized.learn(node);
    if (make_fused(rewriter, node, quantized)) return false;
    return fold_affine(rewriter, node) || hoist_reshape(rewriter, node) ||
           look_up_before_dequantizing(rewriter, node, quantized);
  });
}

}  // namespace taper::detail
