// Float32 attention that never holds more than a block of the scores.
#pragma once

#include <array>

#include "backends/cpu/kernels/loop.h"
#include "base/context.h"

namespace taper::detail::cpu {

// [batch, heads, rows, features], with contiguous features.
struct Heads {
  float* data;
  std::array<int64_t, 3> strides;

  float* row(int64_t batch, int64_t head, int64_t index) const {
    return data + batch * strides[0] + head * strides[1] + index * strides[2];
  }
};

struct Attention {
  int64_t batch, heads, key_heads, queries, keys, features, value_features;
  Heads query, key, value, out;
  // Each is null, or [batch, heads, queries, keys]. The first is float32 to add, or a bool that stands for 0
  // or -inf. Where the second is false, the score becomes `fill`.
  const Operand *mask, *keep;
  float fill;
  bool causal;
  float scale;
  bool safe;               // A query with every key masked gives zeros, and not NaN.
  bool may_round = false;  // The operands of its two products, to bfloat16.
};

// Keys that the masks hide from a whole block of queries, before or after all the others, are not read.
void attend(const Context& context, const Attention& attention);
// The gradients of query, key and value, where `out` holds that of the result.
void attend_backward(const Context& context, const Attention& a, const std::array<Heads, 3>& grads);

}  // namespace taper::detail::cpu
