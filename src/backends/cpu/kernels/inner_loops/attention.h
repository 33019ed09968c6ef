// The inner loops of attention for a block of queries.
//
// The scores are held transposed, with a row for each key and a lane for each query. So the softmax needs no
// sums across lanes, and neither the keys nor the values need packing. Every row of the scores, and of the
// transposed queries, has room for Kernels::max_panel_width queries.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/inner_loops/micro_kernel.h"

namespace taper::detail::cpu {

// scores = keys * transposed queries.
struct ScoreBlock {
  int64_t queries;
  int64_t keys;
  int64_t words;  // In one query or key.
  const Word* transposed_queries;
  const Word* key_rows;
  int64_t key_stride;
  float* scores;
};

// An array of [keys, queries], or with `has_lanes` false of one value for each key.
struct KeyTerms {
  const float* data = nullptr;  // Null leaves the term out.
  bool has_lanes = false;
};

// Turns scores into the weights of an online softmax, in place. Each score first goes through these steps:
//
//   score *= scale;  score = cap * tanh(score / cap);  score += bias;  score = keep ? score : fill;
//
// and becomes -inf unless the key's index is in [first_visible, end_visible) for that query. In bfloat16,
// the weights of two keys share one row of words.
struct SoftmaxBlock {
  int64_t queries;
  int64_t keys;
  float* scores;
  float scale;
  float cap;  // 0 leaves that step out.
  KeyTerms bias = {};
  KeyTerms keep = {};  // 1 or 0.
  float fill = 0;
  // Both are null, or have a value for each query. The indices count from the block's first key.
  const int32_t* first_visible = nullptr;
  const int32_t* end_visible = nullptr;
  // The state, with a value for each query: the maximum of the scores so far, the sum of their exponentials,
  // and the factor by which this block changes the exponentials of the earlier blocks.
  float* max;
  float* sum;
  float* rescale;
};

// results = (results * rescale + weights * values) * normalizer, with one rescale and normalizer for each
// query.
struct ValueBlock {
  int64_t queries;
  int64_t key_words;  // The rows of the weights and of the values.
  int64_t features;
  const Word* weights;
  const Word* values;  // Each row must be readable up to a whole number of vectors.
  int64_t value_stride;
  const float* earlier;  // The results so far, or null.
  int64_t earlier_stride;
  const float* rescale;
  const float* normalizer;  // Null stands for 1.
  float* out;
  int64_t out_stride;
};

// The three steps, for operands of one format.
struct AttentionSteps {
  void (*score)(const ScoreBlock&);
  void (*weigh_scores)(const SoftmaxBlock&);
  void (*add_values)(const ValueBlock&);
};

struct AttentionLoops {
  AttentionSteps float32_attention;
  AttentionSteps bfloat16_attention;  // Null where the CPU has no dot product of bfloat16.
};

}  // namespace taper::detail::cpu
