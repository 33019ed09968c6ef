#include "nn/functional.h"

#include <taper/nn.h>
#include <taper/ops.h>

#include <cmath>
#include <limits>

#include "base/check.h"
#include "core/tensor.h"

namespace taper::detail {
namespace {

// Returns the projected query, key and value, each of shape [batch, length, width].
TensorList project_inputs(const MultiheadCall& call) {
  const auto& [query, key, value] = call.inputs;
  const bool is_packed = call.weights.size() == 1;
  TensorList parts;
  if (is_packed && is_same(query, key) && is_same(key, value)) {
    parts = linear(query, call.weights[0], call.bias).chunk(3, -1);
  } else {
    parts = is_packed ? call.weights[0].chunk(3) : call.weights;
    const TensorList biases = call.bias.defined() ? call.bias.chunk(3) : TensorList(3);
    for (size_t i = 0; i < 3; ++i) parts[i] = linear(call.inputs[i], parts[i], biases[i]);
  }
  for (Tensor& t : parts) {
    if (query.dim() == 2)
      t = t.unsqueeze(0);
    else if (!call.batch_first)
      t = t.transpose(0, 1);
  }
  return parts;
}

// Returns both masks as one term to add to the scores. `scores` is their shape in one head: [queries, keys].
Tensor combine_masks(const MultiheadCall& call, bool uses_attn_mask, int64_t batch, const Shape& scores,
                     DType dtype) {
  Tensor bias;
  if (const Tensor& mask = call.attn_mask; mask.defined() && uses_attn_mask) {
    const Shape by_head = Shape{batch * call.heads} + scores;
    check(mask.shape() == scores || mask.shape() == by_head, "attn_mask must have shape {} or {}, not {}",
          scores, by_head, mask.shape());
    bias = mask_as_bias(mask.dim() == 3 ? mask.unflatten(0, {batch, call.heads}) : mask, dtype);
  }
  const Tensor& padding = call.key_padding_mask;
  if (!padding.defined()) return bias;
  const Shape expected = call.inputs[0].dim() == 2 ? Shape{scores[1]} : Shape{batch, scores[1]};
  check(padding.shape() == expected, "key_padding_mask must have shape {}, not {}", expected,
        padding.shape());
  const Tensor hidden = mask_as_bias(padding, dtype).reshape({batch, 1, 1, scores[1]});
  return bias.defined() ? bias + hidden : hidden;
}

void check_multihead_call(const MultiheadCall& call) {
  check(std::ranges::all_of(call.inputs, &Tensor::defined), "attention needs a query, a key and a value");
  check((call.weights.size() == 1 || call.weights.size() == 3) &&
            std::ranges::all_of(call.weights, &Tensor::defined),
        "attention needs in_proj_weight, or a weight for each of the query, key and value");
  const auto& [query, key, value] = call.inputs;
  check((query.dim() == 2 || query.dim() == 3) && key.dim() == query.dim() && value.dim() == query.dim(),
        "the query, key and value must all have 2 or all have 3 dimensions, but have shapes {}, {} and {}",
        query.shape(), key.shape(), value.shape());
  check(call.heads > 0 && query.size(-1) % call.heads == 0, "a width of {} cannot be shared among {} heads",
        query.size(-1), call.heads);
  check(!call.is_causal || call.attn_mask.defined(),
        "is_causal only says that attn_mask is causal, so that must be given too");
  check(call.bias_kv[0].defined() == call.bias_kv[1].defined(), "give both bias_k and bias_v, or neither");
  check(!call.bias_kv[0].defined() || std::ranges::none_of(call.static_kv, &Tensor::defined),
        "bias_k and bias_v cannot be added to static keys or values");
}

}  // namespace

std::pair<int64_t, int64_t> fans_of(const Tensor& weight) {
  check(weight.dim() >= 2, "a tensor of shape {} has no fan in and fan out", weight.shape());
  const int64_t kernel_elements = product(weight.shape().slice(2, weight.dim()));
  return {kernel_elements * weight.size(1), kernel_elements * weight.size(0)};
}

void reset_uniformly(const TensorList& tensors, int64_t fan_in) {
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  for (const Tensor& t : tensors) {
    if (t.defined()) nn::init::uniform_(t, -bound, bound);
  }
}

void reset_attention(const TensorList& weights, const TensorList& biases, const TensorList& bias_kv) {
  for (const Tensor& t : weights) {
    if (t.defined()) nn::init::xavier_uniform_(t);
  }
  for (const Tensor& t : biases) {
    if (t.defined()) nn::init::constant_(t, 0);
  }
  for (const Tensor& t : bias_kv) {
    if (t.defined()) nn::init::xavier_normal_(t);
  }
}

Tensor gumbel_softmax(const Tensor& logits, const Tensor& tau, bool hard, int64_t dim) {
  // The noise has 32 bits at least, so that no uniform draw is rounded to 1.
  const DType wide = logits.dtype() == DType::float64 ? DType::float64 : DType::float32;
  const Tensor uniform = clamp_min(rand_like(logits.detach(), wide), std::numeric_limits<float>::min());
  Tensor soft = softmax((logits - log(-log(uniform))) / tau, dim).to(logits.dtype());
  if (!hard) return soft;
  return zeros_like(soft).scatter(dim, argmax(soft, dim, true), 1) + (soft - soft.detach());
}

Tensor mask_as_bias(const Tensor& mask, DType dtype) {
  check(mask.dtype() == DType::bool_ || is_floating_point(mask.dtype()),
        "a mask must be bool or floating-point, not {}", mask.dtype());
  return mask.dtype() == DType::bool_ ? zeros_like(mask, dtype).masked_fill(mask, -INFINITY) : mask.to(dtype);
}

std::array<Tensor, 2> multihead_attention(const MultiheadCall& call) {
  check_multihead_call(call);
  const TensorList projected = project_inputs(call);
  const int64_t batch = projected[0].size(0);
  check(projected[1].size(0) == batch && projected[2].size(0) == batch,
        "the query, key and value must have one batch size, but have {}, {} and {}", batch,
        projected[1].size(0), projected[2].size(0));
  const int64_t added_keys = (call.bias_kv[0].defined() ? 1 : 0) + (call.add_zero_attn ? 1 : 0);
  // The attention operator's own causal mask can replace attn_mask only where nothing is added to that mask.
  const bool is_causal =
      call.is_causal && !call.key_padding_mask.defined() && !call.need_weights && added_keys == 0;
  const int64_t key_count = (call.static_kv[0].defined() ? call.static_kv[0] : projected[1]).size(1);
  Tensor bias =
      combine_masks(call, !is_causal, batch, {projected[0].size(1), key_count}, projected[0].dtype());
  if (bias.defined() && added_keys > 0) bias = constant_pad_nd(bias, {0, added_keys});

  // From here on, the query, key and value have shape [batch, heads, length, head width].
  const auto split_heads = [&](const Tensor& t) {
    return t.unflatten(2, {call.heads, t.size(2) / call.heads}).transpose(1, 2);
  };
  const auto key_or_value = [&](size_t i) {
    Tensor t = projected[i + 1];
    if (call.bias_kv[i].defined()) t = cat({t, call.bias_kv[i].expand({batch, 1, -1})}, 1);
    t = call.static_kv[i].defined() ? call.static_kv[i].unflatten(0, {batch, call.heads}) : split_heads(t);
    return call.add_zero_attn ? constant_pad_nd(t, {0, 0, 0, 1}) : t;
  };
  const Tensor query = split_heads(projected[0]);
  const Tensor key = key_or_value(0);
  const Tensor value = key_or_value(1);

  Tensor weights;
  Tensor output;
  if (call.need_weights) {
    Tensor scores = matmul(query / std::sqrt(static_cast<double>(query.size(-1))), key.mT());
    if (bias.defined()) scores = scores + bias;
    weights = dropout(softmax(scores, -1), call.dropout, true);
    output = matmul(weights, value);
    if (call.average_weights) weights = mean(weights, {1});
  } else {
    output = scaled_dot_product_attention(query, key, value, bias, call.dropout, is_causal);
  }
  output = output.transpose(1, 2).flatten(2);
  const bool is_batched = call.inputs[0].dim() == 3;
  if (!is_batched) return {output.squeeze(0), weights.defined() ? weights.squeeze(0) : weights};
  return {call.batch_first ? output : output.transpose(0, 1), weights};
}

}  // namespace taper::detail
