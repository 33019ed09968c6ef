// The arithmetic of loss scaling, which keeps small float16 gradients from rounding to zero.
#pragma once

#include <taper/tensor.h>

namespace taper::detail {

// Divides each gradient by `scale`, in place. Returns whether all the results are finite.
bool unscale_gradients(const TensorList& gradients, float scale);

// A scale that shrinks after each overflow, and grows after `growth_interval` steps without one.
struct LossScale {
  void update(bool overflowed);

  float scale;
  double growth_factor, backoff_factor;
  int64_t growth_interval, steps_without_overflow;
};

}  // namespace taper::detail
