// For work that can give some of its results before it has finished the others.
#pragma once

#include <taper/tensor.h>

#include "base/function_ref.h"

namespace taper::detail {

// A result that has been handed over is None among the rest. Any of them may still come with the rest.
struct OutputReadyCallback {
  const std::vector<bool>& is_wanted;  // By result.
  FunctionRef<void(size_t, Tensor)> take;
};

}  // namespace taper::detail
