// The sliding windows of a convolution.
#pragma once

#include "ops/support/support.h"

namespace taper::detail {

// How the windows move: the checked stride, padding and dilation, with one entry for each spatial dimension.
struct WindowSteps {
  WindowSteps(int64_t dims, const Shape& stride, const Shape& padding, const Shape& dilation)
      : stride(expand_int_list(stride, dims, "the stride", 1)),
        padding(expand_int_list(padding, dims, "the padding", 0)),
        dilation(expand_int_list(dilation, dims, "the dilation", 1)) {}

  // How many windows fit along spatial dimension `d`.
  Size count(int64_t d, Size input, int64_t kernel) const {
    return (input + 2 * padding[d] - span(d, kernel)) / stride[d] + 1;
  }
  // How many pixels a dilated window stretches over.
  int64_t span(int64_t d, int64_t kernel) const { return checked_mul(dilation[d], kernel - 1) + 1; }

  Shape stride;
  Shape padding;
  Shape dilation;
};

// Pads [batch, channels, spatial...] and views it as [batch, channels, windows..., kernel...].
Tensor windows(const Tensor& t, const Shape& kernel, const WindowSteps& s);

}  // namespace taper::detail
