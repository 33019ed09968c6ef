// Lets long-running work hand over some of its results before it has finished the others.
#pragma once

#include <taper/tensor.h>

#include "base/function_ref.h"

namespace taper::detail {

// The work may call `take` for a wanted result, and then returns None in that result's position. It may also
// ignore the callback, and return the result with the others.
struct OutputReadyCallback {
  const std::vector<bool>& is_wanted;  // By the result's index.
  FunctionRef<void(size_t, Tensor)> take;
};

}  // namespace taper::detail
