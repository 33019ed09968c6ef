#include <taper/nn.h>
#include <taper/ops.h>

#include "base/function_ref.h"
#include "nn/functional.h"
#include "nn/module.h"

namespace taper::nn {
namespace {

using namespace detail;

// A transformer layer is a chain of residual blocks: one for each attention, and then the feed-forward block.
// Block i, counted from 1, has the submodules "norm<i>" and "dropout<i>".
void build_transformer_layer(const Module& layer, const TransformerLayerOptions& options,
                             std::initializer_list<const char*> attentions, const Placement& placement) {
  check(options.activation == "relu" || options.activation == "gelu",
        "the activation must be 'relu' or 'gelu', not '{}'", options.activation);
  const int64_t width = options.d_model;
  const MultiheadAttentionOptions attention{.embed_dim = width,
                                            .num_heads = options.nhead,
                                            .dropout = options.dropout,
                                            .bias = options.bias,
                                            .batch_first = options.batch_first};
  for (const char* name : attentions) layer.add_module(name, MultiheadAttention(attention, placement));
  layer.add_module("linear1", Linear(LinearOptions{width, options.dim_feedforward, options.bias}, placement));
  layer.add_module("dropout", Dropout(options.dropout));
  layer.add_module("linear2", Linear(LinearOptions{options.dim_feedforward, width, options.bias}, placement));
  const size_t blocks = attentions.size() + 1;
  const LayerNormOptions norm{.normalized_shape = width, .eps = options.layer_norm_eps, .bias = options.bias};
  for (size_t i = 1; i <= blocks; ++i) layer.add_module(format("norm{}", i), LayerNorm(norm, placement));
  for (size_t i = 1; i <= blocks; ++i) layer.add_module(format("dropout{}", i), Dropout(options.dropout));
}

// Runs `body` with a block's dropout, residual connection and norm around it.
Tensor residual_block(const Module& layer, const TransformerLayerOptions& options, int block, const Tensor& x,
                      FunctionRef<Tensor(const Tensor&)> body) {
  const Module& norm = child_of(layer, format("norm{}", block));
  const Module& dropout = child_of(layer, format("dropout{}", block));
  if (options.norm_first) return x + dropout(body(norm(x)));
  return norm(x + dropout(body(x)));
}

Tensor attend_to(const Module& attention, const Tensor& query, const Tensor& memory, const Tensor& mask,
                 const Tensor& padding_mask, bool is_causal) {
  return attention(query, memory, memory, padding_mask, /*need_weights=*/false, mask,
                   /*average_attn_weights=*/true, is_causal);
}

Tensor feed_forward(const Module& layer, const TransformerLayerOptions& options, const Tensor& x) {
  Tensor hidden = child_of(layer, "linear1")(x);
  if (const Module* activation = layer.impl_().find_child("activation"))
    hidden = (*activation)(hidden);
  else
    hidden = options.activation == "gelu" ? gelu(hidden) : relu(hidden);
  return child_of(layer, "linear2")(child_of(layer, "dropout")(hidden));
}

// An encoder takes the same arguments as its layers, and so does a decoder.
Tensor call_encoder(const Module& module, const Tensor& src, const EncoderMasks& masks) {
  return module(src, masks.src_mask, masks.src_key_padding_mask, masks.is_causal);
}

Tensor call_decoder(const Module& module, const Tensor& tgt, const Tensor& memory,
                    const DecoderMasks& masks) {
  return module(tgt, memory, masks.tgt_mask, masks.memory_mask, masks.tgt_key_padding_mask,
                masks.memory_key_padding_mask, masks.tgt_is_causal, masks.memory_is_causal);
}

Sequential clones_of(const Module& layer, int64_t count) {
  Sequential layers;
  for (int64_t i = 0; i < count; ++i) layers.append(layer.clone());
  return layers;
}

// Passes `x` through each layer of an encoder or decoder, and then through its norm.
TensorList run_stack(const Module& stack, Tensor x,
                     FunctionRef<Tensor(const Module&, const Tensor&)> call_layer) {
  for (const ModuleImpl::Child& layer : child_of(stack, "layers").impl_().children)
    x = call_layer(layer.module, x);
  const Module* norm = stack.impl_().find_child("norm");
  return {norm ? (*norm)(x) : x};
}

}  // namespace

void MultiheadAttention::build_(const Placement& placement) const {
  const int64_t width = options().embed_dim;
  const int64_t heads = options().num_heads;
  check(heads > 0 && width % heads == 0, "a width of {} cannot be shared among {} heads", width, heads);
  const int64_t kdim = options().kdim.value_or(width);
  const int64_t vdim = options().vdim.value_or(width);
  const auto add = [&](const char* name, const Shape& shape, bool present) {
    return add_parameter(*this, name, shape, placement, present);
  };
  // Where the three inputs have one width, their projections are one weight.
  const bool is_packed = kdim == width && vdim == width;
  const TensorList weights{
    add("in_proj_weight", {3 * width, width}, is_packed), add("q_proj_weight", {width, width}, !is_packed),
    add("k_proj_weight", {width, kdim}, !is_packed), add("v_proj_weight", {width, vdim}, !is_packed)};
  const Tensor bias = add("in_proj_bias", {3 * width}, options().bias);
  const TensorList bias_kv{add("bias_k", {1, 1, width}, options().add_bias_kv),
                           add("bias_v", {1, 1, width}, options().add_bias_kv)};
  const Linear out_proj =
      register_module("out_proj", Linear(LinearOptions{width, width, options().bias}, placement));
  reset_attention(weights, {bias, out_proj.bias()}, bias_kv);
}

TensorList MultiheadAttention::forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                       const AttentionCallOptions& call) const {
  MultiheadCall attention;
  attention.inputs = {query, key, value};
  attention.weights = {own_tensor_("in_proj_weight")};
  if (!attention.weights[0].defined())
    attention.weights = {own_tensor_("q_proj_weight"), own_tensor_("k_proj_weight"),
                         own_tensor_("v_proj_weight")};
  attention.bias = own_tensor_("in_proj_bias");
  attention.bias_kv = {own_tensor_("bias_k"), own_tensor_("bias_v")};
  attention.attn_mask = call.attn_mask;
  attention.key_padding_mask = call.key_padding_mask;
  attention.heads = options().num_heads;
  attention.dropout = training() ? options().dropout : 0;
  attention.batch_first = options().batch_first;
  attention.add_zero_attn = options().add_zero_attn;
  attention.need_weights = call.need_weights;
  attention.average_weights = call.average_attn_weights;
  attention.is_causal = call.is_causal;
  const auto [heads, weights] = multihead_attention(attention);
  return {child_of(*this, "out_proj")(heads), weights};
}

TensorList MultiheadAttention::call_(const std::vector<nn::Argument>& arguments) const {
  Tensor query;
  Tensor key;
  Tensor value;
  AttentionCallOptions call;
  ArgumentBinder binder;
  binder.required("query", &query).required("key", &key).required("value", &value);
  call.declare_(binder);
  binder.bind(kName, arguments);
  return forward(query, key, value, call);
}

void TransformerEncoderLayer::build_(const Placement& placement) const {
  build_transformer_layer(*this, options(), {"self_attn"}, placement);
}

Tensor TransformerEncoderLayer::forward(const Tensor& src, const EncoderMasks& masks) const {
  const Tensor attended = residual_block(*this, options(), 1, src, [&](const Tensor& x) {
    return attend_to(child_of(*this, "self_attn"), x, x, masks.src_mask, masks.src_key_padding_mask,
                     masks.is_causal);
  });
  return residual_block(*this, options(), 2, attended,
                        [&](const Tensor& x) { return feed_forward(*this, options(), x); });
}

TensorList TransformerEncoderLayer::call_(const std::vector<nn::Argument>& arguments) const {
  Tensor src;
  EncoderMasks masks;
  ArgumentBinder binder;
  binder.required("src", &src);
  masks.declare_(binder);
  binder.bind(kName, arguments);
  return {forward(src, masks)};
}

void TransformerDecoderLayer::build_(const Placement& placement) const {
  build_transformer_layer(*this, options(), {"self_attn", "multihead_attn"}, placement);
}

Tensor TransformerDecoderLayer::forward(const Tensor& tgt, const Tensor& memory,
                                        const DecoderMasks& masks) const {
  Tensor attended = residual_block(*this, options(), 1, tgt, [&](const Tensor& x) {
    return attend_to(child_of(*this, "self_attn"), x, x, masks.tgt_mask, masks.tgt_key_padding_mask,
                     masks.tgt_is_causal);
  });
  attended = residual_block(*this, options(), 2, attended, [&](const Tensor& x) {
    return attend_to(child_of(*this, "multihead_attn"), x, memory, masks.memory_mask,
                     masks.memory_key_padding_mask, masks.memory_is_causal);
  });
  return residual_block(*this, options(), 3, attended,
                        [&](const Tensor& x) { return feed_forward(*this, options(), x); });
}

TensorList TransformerDecoderLayer::call_(const std::vector<nn::Argument>& arguments) const {
  Tensor tgt;
  Tensor memory;
  DecoderMasks masks;
  ArgumentBinder binder;
  binder.required("tgt", &tgt).required("memory", &memory);
  masks.declare_(binder);
  binder.bind(kName, arguments);
  return {forward(tgt, memory, masks)};
}

TransformerEncoder::TransformerEncoder(const Module& layer, int64_t num_layers,
                                       const std::optional<Module>& norm)
    : TransformerEncoder(clones_of(layer, num_layers), norm) {}

TransformerEncoder::TransformerEncoder(const Sequential& layers, const std::optional<Module>& norm) {
  add_module("layers", layers);
  if (norm) add_module("norm", *norm);
  set_forward_([](const Module& self, const std::vector<nn::Argument>& arguments) {
    Tensor src;
    EncoderMasks masks;
    ArgumentBinder binder;
    binder.required("src", &src).optional("mask", &masks.src_mask);
    binder.optional("src_key_padding_mask", &masks.src_key_padding_mask)
        .optional("is_causal", &masks.is_causal);
    binder.bind("TransformerEncoder", arguments);
    return run_stack(self, src,
                     [&](const Module& layer, const Tensor& x) { return call_encoder(layer, x, masks); });
  });
}

TransformerDecoder::TransformerDecoder(const Module& layer, int64_t num_layers,
                                       const std::optional<Module>& norm)
    : TransformerDecoder(clones_of(layer, num_layers), norm) {}

TransformerDecoder::TransformerDecoder(const Sequential& layers, const std::optional<Module>& norm) {
  add_module("layers", layers);
  if (norm) add_module("norm", *norm);
  set_forward_([](const Module& self, const std::vector<nn::Argument>& arguments) {
    Tensor tgt;
    Tensor memory;
    DecoderMasks masks;
    ArgumentBinder binder;
    binder.required("tgt", &tgt).required("memory", &memory);
    masks.declare_(binder);
    binder.bind("TransformerDecoder", arguments);
    return run_stack(self, tgt, [&](const Module& layer, const Tensor& x) {
      return call_decoder(layer, x, memory, masks);
    });
  });
}

void Transformer::build_(const Placement& placement) const {
  const TransformerOptions& all = options();
  const TransformerLayerOptions layer{.d_model = all.d_model,
                                      .nhead = all.nhead,
                                      .dim_feedforward = all.dim_feedforward,
                                      .dropout = all.dropout,
                                      .activation = all.activation,
                                      .layer_norm_eps = all.layer_norm_eps,
                                      .batch_first = all.batch_first,
                                      .norm_first = all.norm_first,
                                      .bias = all.bias};
  const LayerNormOptions norm{.normalized_shape = all.d_model, .eps = all.layer_norm_eps, .bias = all.bias};

  const Sequential encoder_layers;
  for (int64_t i = 0; i < all.num_encoder_layers; ++i)
    encoder_layers.append(TransformerEncoderLayer(layer, placement));
  add_module("encoder", TransformerEncoder(encoder_layers, LayerNorm(norm, placement)));
  const Sequential decoder_layers;
  for (int64_t i = 0; i < all.num_decoder_layers; ++i)
    decoder_layers.append(TransformerDecoderLayer(layer, placement));
  add_module("decoder", TransformerDecoder(decoder_layers, LayerNorm(norm, placement)));

  for (const Tensor& parameter : parameters()) {
    if (parameter.dim() > 1) init::xavier_uniform_(parameter);
  }
}

Tensor Transformer::forward(const Tensor& src, const Tensor& tgt, const TransformerMasks& masks) const {
  const EncoderMasks for_encoder{masks.src_mask, masks.src_key_padding_mask, masks.src_is_causal};
  const DecoderMasks for_decoder{
    masks.tgt_mask,      masks.memory_mask,     masks.tgt_key_padding_mask, masks.memory_key_padding_mask,
    masks.tgt_is_causal, masks.memory_is_causal};
  const Tensor memory = call_encoder(child_of(*this, "encoder"), src, for_encoder);
  return call_decoder(child_of(*this, "decoder"), tgt, memory, for_decoder);
}

TensorList Transformer::call_(const std::vector<nn::Argument>& arguments) const {
  Tensor src;
  Tensor tgt;
  TransformerMasks masks;
  ArgumentBinder binder;
  binder.required("src", &src).required("tgt", &tgt);
  masks.declare_(binder);
  binder.bind(kName, arguments);
  return {forward(src, tgt, masks)};
}

}  // namespace taper::nn
