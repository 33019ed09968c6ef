#include <taper/ops.h>

#include "compiler/passes/packed_matmuls.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/pointwise.h"
#include "compiler/passes/quantized_weights.h"

namespace taper::detail {
namespace {

// The weight and the scale for pack_weight, if the node's weight was quantized in a way that it takes.
std::optional<std::pair<Tensor, Tensor>> quantized_packing(const Node& node,
                                                           const QuantizedWeights& quantized) {
  const QuantizedWeight* found = node.op == &op_linear::op || node.op == &op_convolution::op
                                     ? quantized.find(node.input("weight"))
                                     : nullptr;
  const Tensor scales = !found ? Tensor() : found->has_nibbles() ? found->scales : found->row_scales();
  return scales.defined() ? std::optional(std::pair(found->values, scales)) : std::nullopt;
}

bool can_pack(const Node& node, bool is_quantized) {
  if ((node.op != &op_linear::op && node.op != &op_convolution::op) || node.outputs.size() != 1 ||
      !node.outputs[0].is<Tensor>() || node.result().dtype() == DType::float64)
    return false;
  // A convolution packs its weight in any case, and gains a free layout and an epilogue by this form.
  const bool may_vary = node.op == &op_convolution::op && node.result().dtype() == DType::float32 &&
                        has_static_shape(node.input("weight").get<Tensor>());
  if (!std::ranges::all_of(std::span(node.inputs).subspan(may_vary ? 3 : is_quantized ? 2 : 1), is_constant))
    return false;
  try {
    const Values examples = examples_of(node.inputs);
    Values results;
    call_meta(*node.op, examples, results);
    const auto& result = results[0].get<Tensor>();
    return has_kernel_for(*node.op, examples) && result.shape() == node.result().shape() &&
           result.dtype() == node.result().dtype() && node.input("weight").get<Tensor>().numel() > 0;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return false;
  }
}

void lower(Rewriter& r, Node& node, const std::optional<std::pair<Tensor, Tensor>>& quantized) {
  const bool is_linear = node.op == &op_linear::op;
  const auto weight = node.input("weight").get<Tensor>();
  const auto& bias = node.input("bias").as<Tensor>();
  Values inputs{node.inputs[0],
                add_packing(r, {TensorList{quantized ? quantized->first : weight},
                                quantized ? quantized->second : Tensor(),
                                is_linear ? Value(1) : node.input("groups"), 0}),
                weight.shape(),
                bias.defined() && is_constant(bias) ? bias.to(DType::float32).contiguous() : bias,
                TensorList(),
                Floats()};
  for (const char* name : {"stride", "padding", "dilation", "groups"}) {
    if (!is_linear) inputs.push_back(node.input(name));
  }
  node.origin = node.origin ? node.origin : node.op;
  node.op = is_linear ? &op_packed_linear::op : &op_packed_convolution::op;
  node.inputs = std::move(inputs);
}

// Finite constants for each channel, if that is all that `t` is.
Tensor channel_values(const Tensor& t, const Node& product) {
  if (symbol_of(t) != kNoSymbol || !is_per_channel(t, product)) return {};
  const Tensor values = t.flatten().to(DType::float32).expand({product.input("weight_shape").as<Shape>()[0]});
  return all(isfinite(values)).item<bool>() ? values : Tensor();
}

// Whether scaling the weight's rows by `scale` overflows nothing, and flushes to zero only what is too small
// to count beside the row's largest entry.
bool can_scale_weight(const Value& weights, const Tensor& scale) {
  constexpr double kSmallest = 0x1p-100;
  constexpr double kLargest = 0x1p100;
  if (!is_constant(weights)) return false;
  const Tensor& weight = weights.get<TensorList>()[0];
  const Shape row = row_major_order(weight.dim()).slice(1, weight.dim());
  const Tensor peaks = maximum(amax(weight, row).to(DType::float64), -amin(weight, row).to(DType::float64));
  const auto is_in_range = [&](const Tensor& t) {
    return all((t == 0) | ((t >= kSmallest) & (t <= kLargest))).item<bool>();
  };
  return is_in_range(abs(scale)) && is_in_range(peaks * abs(scale));
}

// The product rounds its sum with the bias before the next step sees it. Changing the bias skips that
// rounding, which counts if the bias or the shift is large. A bare shift is left to the epilogue in any case.
bool can_change_bias(const Tensor& bias, const Tensor& scale, const Tensor& shift) {
  constexpr double kLargest = 32;
  if (!bias.defined() || is_within(bias, 0)) return true;
  return scale.defined() && is_within(bias, kLargest) && is_within(bias * scale, kLargest) &&
         (!shift.defined() || is_within(shift, kLargest));
}

// A constant scale or shift for each channel, which is what a batch norm has become, goes into the weight
// and the bias. A 16-bit result is rounded too coarsely for that.
bool absorb_affine(Rewriter& r, const Node& node) {
  // A larger scale could make terms overflow whose sum is finite.
  constexpr double kLargestScale = 1024;
  const bool follows_product = std::ranges::any_of(node.inputs, [&](const Value& v) {
    return v.is<Tensor>() && is_packed_product(r.sole_producer(v.get<Tensor>()));
  });
  const std::optional<Pointwise> step = follows_product ? as_pointwise(node) : std::nullopt;
  if (!step) return false;
  const TensorList& x = step->operands;
  const bool is_sum = step->step == PointwiseOp::add && step->p == 1;
  const bool has_both = step->step == PointwiseOp::mul_add && step->p == 1;
  if (!is_sum && !has_both && step->step != PointwiseOp::mul) return false;
  const bool product_is_last = symbol_of(x.back()) != kNoSymbol;
  const Node* product = r.sole_producer(x[x.size() - (product_is_last ? 1 : 2)]);
  if (!is_packed_product(product) || product->result().shape() != node.result().shape() ||
      product->result().dtype() != DType::float32 || node.result().dtype() != DType::float32)
    return false;
  const Tensor other = channel_values(x[x.size() - (product_is_last ? 2 : 1)], *product);
  const Tensor shift = is_sum ? other : has_both ? channel_values(x[0], *product) : Tensor();
  Node* packing = r.producer(product->input("packed").get<Tensor>());
  if (!other.defined() || (has_both && !shift.defined()) || !packing || !is_constant(product->input("bias")))
    return false;
  Tensor bias = product->input("bias").as<Tensor>();
  if (!can_change_bias(bias, is_sum ? Tensor() : other, shift)) return false;
  if (!is_sum) {
    Value& scale = packing->input("scale");
    if (!scale.is_none() && scale.get<Tensor>().dim() != 1) return false;
    const Tensor wide = other.to(DType::float64);
    const Tensor total = scale.is_none() ? wide : scale.get<Tensor>() * wide;
    if (!is_within(other, kLargestScale) || !is_within(total, kLargestScale) ||
        !can_scale_weight(packing->input("weights"), total))
      return false;
    scale = total.to(DType::float32);
    if (bias.defined()) bias = bias * other;
  }
  Node moved = *product;
  moved.input("bias") = !shift.defined() ? bias : bias.defined() ? bias + shift : shift.contiguous();
  moved.outputs = node.outputs;
  r.add(std::move(moved));
  return true;
}

// A reshape that keeps the features is done to a linear layer's input instead, which leaves its result next
// to what follows.
bool hoist_reshape(Rewriter& r, const Node& node) {
  if (node.op != &op_view::op && node.op != &op_reshape::op) return false;
  const Node* found = r.sole_producer(node.inputs[0].get<Tensor>());
  SizeList sizes = node.inputs[1].get<SizeList>();
  if (!found || found->op != &op_packed_linear::op || sizes.empty() || node.result().dim() != sizes.size() ||
      !is_static(node.result(), -1) || node.result().size(-1) != found->result().size(-1))
    return false;
  const Node product = *found;
  const Shape weight_shape = product.input("weight_shape").as<Shape>();
  sizes.back() = weight_shape[1];
  return r.rewrite(node, [&] {
    return packed_linear(product.inputs[0].get<Tensor>().reshape(sizes),
                         product.input("packed").get<Tensor>(), weight_shape,
                         product.input("bias").as<Tensor>(), {}, {});
  });
}

// Rows of a quantized table are looked up before they become floats.
bool gather_first(Rewriter& r, const Node& node, const QuantizedWeights& quantized) {
  const QuantizedWeight* table = node.op == &op_index_select::op ? quantized.find(node.inputs[0]) : nullptr;
  const Tensor scales = table ? table->row_scales() : Tensor();
  if (!scales.defined() || table->values.dim() != 2 || !is_constant(node.input("dim")) ||
      node.input("dim").as<int64_t>() != 0)
    return false;
  return r.rewrite(node, [&] {
    const auto& rows = node.input("index").get<Tensor>();
    return dequantize_bytes(table->values.index_select(0, rows), scales.unsqueeze(1).index_select(0, rows),
                            Tensor(), node.result().dtype());
  });
}

}  // namespace

void lower_matmuls(Graph& graph) {
  Rewriter r(graph);
  QuantizedWeights quantized;
  r.run([&](Node& node) {
    if (!node.outputs.empty() && !r.aliases().is_written(node.outputs[0])) quantized.note(node);
    if (const auto packing = quantized_packing(node, quantized); can_pack(node, packing.has_value())) {
      lower(r, node, packing);
      return false;
    }
    return absorb_affine(r, node) || hoist_reshape(r, node) || gather_first(r, node, quantized);
  });
}

}  // namespace taper::detail
