// The arithmetic and initialization rules that the layers of C++ and of Python share, beyond single
// operators.
#pragma once

#include <taper/tensor.h>

#include <array>
#include <utility>

namespace taper::detail {

// Returns a weight's fan in and fan out: how many inputs feed one output, and how many outputs one input
// feeds.
std::pair<int64_t, int64_t> fans_of(const Tensor& weight);
// Fills each defined tensor uniformly from within 1 / sqrt(fan_in) of zero, which is PyTorch's default.
void reset_uniformly(const TensorList& tensors, int64_t fan_in);
// Initializes an attention layer's tensors, skipping any that is undefined.
void reset_attention(const TensorList& weights, const TensorList& biases, const TensorList& bias_kv);

// Returns softmax((logits + noise) / tau) for Gumbel noise. With `hard`, the result is one-hot at that
// softmax's maximum, and has the softmax's gradient.
Tensor gumbel_softmax(const Tensor& logits, const Tensor& tau, bool hard, int64_t dim);

// Returns what a mask adds to the attention scores. In a mask of bools, true hides a position.
Tensor mask_as_bias(const Tensor& mask, DType dtype);

// The arguments of multi-head attention. Any tensor but the inputs and weights may be undefined.
struct MultiheadCall {
  std::array<Tensor, 3> inputs;     // The query, the key and the value.
  TensorList weights;               // A projection for each input, or one weight that holds all three.
  Tensor bias;                      // The biases of the three projections, one after another.
  std::array<Tensor, 2> bias_kv;    // One more position for the keys, and one for the values.
  std::array<Tensor, 2> static_kv;  // Keys and values that are already projected and split into heads.
  Tensor attn_mask;
  Tensor key_padding_mask;
  int64_t heads = 1;
  double dropout = 0;
  bool batch_first = false;
  bool add_zero_attn = false;
  bool need_weights = true;
  bool average_weights = true;
  bool is_causal = false;
};

// Returns the heads' concatenated results, which the output projection reads next, and the attention weights.
// The weights are undefined without `need_weights`.
std::array<Tensor, 2> multihead_attention(const MultiheadCall& call);

}  // namespace taper::detail
