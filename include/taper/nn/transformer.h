// Multi-head attention and transformer layers. In a mask of bools, true hides a position.
#pragma once

#include <taper/nn/layer.h>

namespace taper::nn {

struct MultiheadAttentionOptions {
  int64_t embed_dim = 0;
  int64_t num_heads = 0;
  double dropout = 0;
  bool bias = true;
  bool add_bias_kv = false;
  bool add_zero_attn = false;
  std::optional<int64_t> kdim = {};  // By default, embed_dim.
  std::optional<int64_t> vdim = {};  // By default, embed_dim.
  bool batch_first = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("embed_dim", &embed_dim)
        .required("num_heads", &num_heads)
        .optional("dropout", &dropout)
        .optional("bias", &bias)
        .optional("add_bias_kv", &add_bias_kv)
        .optional("add_zero_attn", &add_zero_attn)
        .optional("kdim", &kdim)
        .optional("vdim", &vdim)
        .optional("batch_first", &batch_first);
  }
};

// The optional arguments of MultiheadAttention::forward().
struct AttentionCallOptions {
  Tensor key_padding_mask = {};
  bool need_weights = true;
  Tensor attn_mask = {};
  bool average_attn_weights = true;
  bool is_causal = false;  // A promise that attn_mask is causal.

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("key_padding_mask", &key_padding_mask)
        .optional("need_weights", &need_weights)
        .optional("attn_mask", &attn_mask)
        .optional("average_attn_weights", &average_attn_weights)
        .optional("is_causal", &is_causal);
  }
};

// Attention with several heads, between projections of its inputs and of its output.
// The results are the output and the attention weights, which are undefined without `need_weights`.
struct MultiheadAttention : Layer<MultiheadAttention, MultiheadAttentionOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "MultiheadAttention";
  TensorList forward(const Tensor& query, const Tensor& key, const Tensor& value,
                     const AttentionCallOptions& call = {}) const;
  void build_(const Placement& placement) const;
  TensorList call_(const std::vector<Argument>& arguments) const;
};

struct TransformerLayerOptions {
  int64_t d_model = 0;
  int64_t nhead = 0;
  int64_t dim_feedforward = 2048;
  double dropout = 0.1;
  std::string activation = "relu";  // Or "gelu".
  double layer_norm_eps = 1e-5;
  bool batch_first = false;
  bool norm_first = false;
  bool bias = true;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("d_model", &d_model)
        .required("nhead", &nhead)
        .optional("dim_feedforward", &dim_feedforward)
        .optional("dropout", &dropout)
        .optional("activation", &activation)
        .optional("layer_norm_eps", &layer_norm_eps)
        .optional("batch_first", &batch_first)
        .optional("norm_first", &norm_first)
        .optional("bias", &bias);
  }
};

struct EncoderMasks {
  Tensor src_mask = {};
  Tensor src_key_padding_mask = {};
  bool is_causal = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("src_mask", &src_mask)
        .optional("src_key_padding_mask", &src_key_padding_mask)
        .optional("is_causal", &is_causal);
  }
};

struct DecoderMasks {
  Tensor tgt_mask = {};
  Tensor memory_mask = {};
  Tensor tgt_key_padding_mask = {};
  Tensor memory_key_padding_mask = {};
  bool tgt_is_causal = false;
  bool memory_is_causal = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("tgt_mask", &tgt_mask)
        .optional("memory_mask", &memory_mask)
        .optional("tgt_key_padding_mask", &tgt_key_padding_mask)
        .optional("memory_key_padding_mask", &memory_key_padding_mask)
        .optional("tgt_is_causal", &tgt_is_causal)
        .optional("memory_is_causal", &memory_is_causal);
  }
};

// Self-attention, and then a feed-forward network.
// A submodule that is added under the name "activation" takes the place of that option, here and in the
// decoder layer.
struct TransformerEncoderLayer : Layer<TransformerEncoderLayer, TransformerLayerOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "TransformerEncoderLayer";
  Tensor forward(const Tensor& src, const EncoderMasks& masks = {}) const;
  void build_(const Placement& placement) const;
  TensorList call_(const std::vector<Argument>& arguments) const;
};

// Self-attention, attention to the encoder's output, and then a feed-forward network.
struct TransformerDecoderLayer : Layer<TransformerDecoderLayer, TransformerLayerOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "TransformerDecoderLayer";
  Tensor forward(const Tensor& tgt, const Tensor& memory, const DecoderMasks& masks = {}) const;
  void build_(const Placement& placement) const;
  TensorList call_(const std::vector<Argument>& arguments) const;
};

// A stack of encoder layers, and then a norm if there is one.
struct TransformerEncoder : Module {
  // The stack has `num_layers` clones of `layer`.
  TransformerEncoder(const Module& layer, int64_t num_layers, const std::optional<Module>& norm = {});
  // The stack has these very layers.
  TransformerEncoder(const Sequential& layers, const std::optional<Module>& norm);
};

// A stack of decoder layers, and then a norm if there is one.
struct TransformerDecoder : Module {
  // The stack has `num_layers` clones of `layer`.
  TransformerDecoder(const Module& layer, int64_t num_layers, const std::optional<Module>& norm = {});
  // The stack has these very layers.
  TransformerDecoder(const Sequential& layers, const std::optional<Module>& norm);
};

struct TransformerOptions {
  int64_t d_model = 512;
  int64_t nhead = 8;
  int64_t num_encoder_layers = 6;
  int64_t num_decoder_layers = 6;
  int64_t dim_feedforward = 2048;
  double dropout = 0.1;
  std::string activation = "relu";  // Or "gelu".
  double layer_norm_eps = 1e-5;
  bool batch_first = false;
  bool norm_first = false;
  bool bias = true;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("d_model", &d_model)
        .optional("nhead", &nhead)
        .optional("num_encoder_layers", &num_encoder_layers)
        .optional("num_decoder_layers", &num_decoder_layers)
        .optional("dim_feedforward", &dim_feedforward)
        .optional("dropout", &dropout)
        .optional("activation", &activation)
        .optional("layer_norm_eps", &layer_norm_eps)
        .optional("batch_first", &batch_first)
        .optional("norm_first", &norm_first)
        .optional("bias", &bias);
  }
};

struct TransformerMasks {
  Tensor src_mask = {};
  Tensor tgt_mask = {};
  Tensor memory_mask = {};
  Tensor src_key_padding_mask = {};
  Tensor tgt_key_padding_mask = {};
  Tensor memory_key_padding_mask = {};
  bool src_is_causal = false;
  bool tgt_is_causal = false;
  bool memory_is_causal = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("src_mask", &src_mask)
        .optional("tgt_mask", &tgt_mask)
        .optional("memory_mask", &memory_mask)
        .optional("src_key_padding_mask", &src_key_padding_mask)
        .optional("tgt_key_padding_mask", &tgt_key_padding_mask)
        .optional("memory_key_padding_mask", &memory_key_padding_mask)
        .optional("src_is_causal", &src_is_causal)
        .optional("tgt_is_causal", &tgt_is_causal)
        .optional("memory_is_causal", &memory_is_causal);
  }
};

// An encoder and a decoder.
struct Transformer : Layer<Transformer, TransformerOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Transformer";
  Tensor forward(const Tensor& src, const Tensor& tgt, const TransformerMasks& masks = {}) const;
  void build_(const Placement& placement) const;
  TensorList call_(const std::vector<Argument>& arguments) const;
};

}  // namespace taper::nn
