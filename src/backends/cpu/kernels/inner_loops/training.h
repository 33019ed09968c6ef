// The inner loops of the backward pass, of dropout and of the optimizers.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace taper::detail::cpu {

// For each column, adds the sum of (a - center_a) to `total`, and the sum of (a - center_a) * (b - center_b)
// to `product`. The centers have a value for each column. They and `total` may be null.
struct ColumnSums {
  int64_t rows;
  int64_t columns;
  const float* a;
  int64_t lda;
  const float* b;
  int64_t ldb;
  const float* center_a = nullptr;
  const float* center_b = nullptr;
  float* total = nullptr;
  float* product;
};

// The gradient of layer norm or RMS norm, on contiguous rows of `count` values.
struct NormGradient {
  int64_t rows;
  int64_t count;
  const float* grad;
  const float* in;
  const float* mean;  // Null for RMS norm.
  const float* rstd;
  const float* weight;  // May be null.
  float* out;
  float* weight_sums;
  float* bias_sums;
};

// What the steps of all optimizers have in common.
struct Update {
  int64_t count;
  float* param;
  const float* grad;
  bool maximize;
  double rate;
  double weight_decay;
};

struct AdamUpdate {
  Update common;
  float* exp_avg;
  float* exp_avg_sq;
  float* max_exp_avg_sq;  // Null without AMSGrad.
  double beta1;
  double beta2;
  double eps;
  double root_scale;  // The bias correction of the square root of exp_avg_sq.
  double kept;        // The share of the parameter that decoupled weight decay leaves.
};

struct SgdUpdate {
  Update common;
  float* momentum_buffer;  // Null without momentum.
  double momentum;
  double dampening;
  bool nesterov;
};

struct TrainingLoops {
  void (*sum_columns)(const ColumnSums&);
  // Returns the two sums of ColumnSums, taken along one row.
  std::array<float, 2> (*sum_products)(const float* a, float center_a, const float* b, float center_b,
                                       int64_t count);
  // Writes the input's gradient, and adds the weight's and the bias's to their sums.
  void (*normalize_backward)(const NormGradient&);
  // Multiplies the softmax's `weights` by `normalizer`. Then it turns `grad`, the gradient of those weights,
  // into the gradient of the scores before they were multiplied by `scale`.
  void (*softmax_backward)(float* weights, float* grad, int64_t count, float normalizer, float scale);
  // In each of `count` channels, adds the gradient to `out` at the offset where `in` is largest.
  void (*add_at_maximum)(float* out, const float* in, std::span<const int64_t> offsets, const float* grad,
                         int64_t count);
  // Sets each of out[begin, end) to 1 with that probability, and else to 0. A flag depends only on the key
  // and on its index.
  void (*draw_mask)(uint8_t* out, int64_t begin, int64_t end, uint64_t key, double probability);
  void (*adam)(const AdamUpdate&);
  void (*sgd)(const SgdUpdate&);
};

}  // namespace taper::detail::cpu
