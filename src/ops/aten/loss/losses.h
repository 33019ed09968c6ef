// The `reduction` argument that all loss functions share.
#pragma once

#include "ops/support/support.h"

namespace taper::detail {

inline constexpr int64_t kReduceNone = 0;
inline constexpr int64_t kReduceMean = 1;
inline constexpr int64_t kReduceSum = 2;

inline Tensor apply_reduction(const Tensor& losses, int64_t reduction) {
  check(reduction >= kReduceNone && reduction <= kReduceSum, "the reduction must be 0, 1 or 2, not {}",
        reduction);
  if (reduction == kReduceNone) return losses;
  return reduction == kReduceMean ? mean(losses) : sum(losses);
}

// As in PyTorch, a mean divides by the sum of the weights, and not by the number of losses.
inline Tensor apply_weighted_reduction(const Tensor& losses, int64_t reduction, const Tensor& weights) {
  return reduction == kReduceMean ? sum(losses) / sum(weights) : apply_reduction(losses, reduction);
}

}  // namespace taper::detail
