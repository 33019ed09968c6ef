// Float32 convolution over any number of spatial dimensions, with channels innermost.
#pragma once

#include "cpu/gemm.h"
#include "cpu/loop.h"

namespace taper::detail::cpu {

// How a kernel slides over an image. Each list has an entry for each spatial dimension.
struct Window {
  Shape input, kernel, stride, padding, dilation, output;
};

struct Convolution {
  Window window;
  int64_t batch, in_channels, out_channels, groups;

  bool is_depthwise() const { return groups > 1 && groups == in_channels && groups == out_channels; }
};

// `in` is [batch, spatial..., channels], of any strides and type; `out` is that order, contiguous.
// The weight is [taps, channels] if depthwise. Otherwise each group has a matrix of taps * channels
// rows, `group_stride` floats after the one before.
void convolve(const Context& context, const Convolution& convolution, float* out, const Operand& in,
              const RightMatrix& weight, int64_t group_stride, const Epilogue& epilogue);

}  // namespace taper::detail::cpu
