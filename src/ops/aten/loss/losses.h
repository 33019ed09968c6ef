// What the loss functions share.
#pragma once

#include "ops/support/support.h"

namespace taper::detail {

// A reduction of 0 keeps each loss, 1 takes their mean and 2 their sum.
inline Tensor reduced(const Tensor& losses, int64_t reduction) {
  check(reduction >= 0 && reduction <= 2, "the reduction must be 0, 1 or 2, not {}", reduction);
  return reduction == 0 ? losses : reduction == 1 ? mean(losses) : sum(losses);
}

}  // namespace taper::detail
