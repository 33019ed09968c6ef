// Scaled dot-product attention in float32. It never holds more than a block of the scores.
#pragma once

#include <array>
#include <cstdint>

#include "backends/cpu/kernels/loop.h"
#include "base/context.h"

namespace taper::detail::cpu {

// An array of [batch, heads, rows, features], with contiguous features.
struct Heads {
  float* row(int64_t batch, int64_t head, int64_t index) const {
    return data + batch * strides[0] + head * strides[1] + index * strides[2];
  }
  int64_t row_stride() const { return strides[2]; }

  float* data;
  std::array<int64_t, 3> strides;
};

struct Attention {
  int64_t batch;
  int64_t heads;
  int64_t key_heads;  // It divides `heads`. Neighbouring query heads share a head of keys and values.
  int64_t queries;
  int64_t keys;
  int64_t features;
  int64_t value_features;
  Heads query;
  Heads key;
  Heads value;
  Heads out;
  // Both masks are null, or [batch, heads, queries, keys]. `mask` is added to the scaled scores. It is
  // float32, or a bool that stands for 0 if true and for -inf if false. Where `keep` is false, the score then
  // becomes `fill`.
  const Operand* mask;
  const Operand* keep;
  float fill;
  bool causal;
  float scale;
  bool safe;               // Whether a query whose keys are all masked gives zeros, and not NaN.
  bool may_round = false;  // Whether the operands of the two matmuls may be rounded to bfloat16.
  // Unless this is 0, each scaled score becomes cap * tanh(score / cap) before the masks apply.
  float cap = 0;
};

// Returns the start of one query's row of a mask.
inline const std::byte* mask_row(const Operand& mask, int64_t batch, int64_t head, int64_t query) {
  return mask.at(batch * mask.strides[0] + head * mask.strides[1] + query * mask.strides[2]);
}

// Keys at either end that the masks hide from a whole block of queries are not read. So decoding pays only
// for the filled part of a cache.
void attend(const Context& context, const Attention& attention);

// What attend() does for up to that many queries, if the values are whole vectors.
inline constexpr int64_t kMaxDecodingQueries = 2;
void attend_by_keys(const Context& context, const Attention& a);

// Writes the gradients of the query, the key and the value. `a.out` holds the gradient of the result.
void attend_backward(const Context& context, const Attention& a, const std::array<Heads, 3>& grads);

}  // namespace taper::detail::cpu
