// The arithmetic and initialization rules that the layers of C++ and of Python share, beyond single
// operators.
#pragma once

#include <taper/tensor.h>

#include <array>
#include <utility>

namespace taper::detail {

// How many inputs, and how many outputs, each value of a weight has to do with.
std::pair<int64_t, int64_t> fans_of(const Tensor& weight);
// Draws each tensor that is defined from within 1 / sqrt(fan_in) of zero.
void reset_uniformly(const TensorList& tensors, int64_t fan_in);
// Gives first values to those of an attention layer's tensors that are defined.
void reset_attention(const TensorList& weights, const TensorList& biases, const TensorList& appended);

// What a mask adds to the scores of attention. In a mask of bools, true hides.
Tensor mask_as_bias(const Tensor& mask, DType dtype);

// A call of multi-head attention. Any tensor but the inputs and weights may be undefined.
struct MultiheadCall {
  std::array<Tensor, 3> inputs;  // The query, the key and the value.
  TensorList weights;            // One for each input, or one that holds all three.
  Tensor bias;
  std::array<Tensor, 2> appended;  // A further row for the keys, and one for the values.
  std::array<Tensor, 2> replaced;  // Keys and values that are already projected and split into heads.
  Tensor attn_mask, key_padding_mask;
  int64_t heads = 1;
  double dropout = 0;
  bool batch_first = false, add_zero_attn = false;
  bool need_weights = true, average_weights = true, is_causal = false;
};

// The heads' results side by side, for the output projection to read, and the weights if they are needed.
std::array<Tensor, 2> multihead_attention(const MultiheadCall& call);

}  // namespace taper::detail
