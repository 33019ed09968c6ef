// The windows that a kernel slides over.
#pragma once

#include "ops/support/support.h"

namespace taper::detail {

struct Sliding {
  Sliding(int64_t dims, const Shape& stride, const Shape& padding, const Shape& dilation)
      : stride(per_dimension(stride, dims, "the stride", 1)),
        padding(per_dimension(padding, dims, "the padding", 0)),
        dilation(per_dimension(dilation, dims, "the dilation", 1)) {}

  // How many windows fit along spatial dimension `d`.
  Size count(int64_t d, Size input, int64_t kernel) const {
    return (input + 2 * padding[d] - span(d, kernel)) / stride[d] + 1;
  }
  int64_t span(int64_t d, int64_t kernel) const { return checked_mul(dilation[d], kernel - 1) + 1; }

  Shape stride, padding, dilation;
};

// [batch, channels, spatial...] as [batch, channels, windows..., kernel...].
Tensor windows(const Tensor& t, const Shape& kernel, const Sliding& s);

}  // namespace taper::detail
