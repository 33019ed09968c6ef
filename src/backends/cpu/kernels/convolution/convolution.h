// Convolution over any number of spatial dimensions, with channels innermost. Where the weight has pairs or
// quads, so has the image, and each word counts as a channel.
#pragma once

#include <vector>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/memory.h"

namespace taper::detail::cpu {

// How a kernel slides over an image. Each list has an entry for each spatial dimension.
struct Window {
  Shape input, kernel, stride, padding, dilation, output;
};

struct Convolution {
  Window window;
  int64_t batch, in_channels, out_channels, groups;
  float fill = 0;  // The word in the padding.
};

// Whether a weight of [outputs, inputs, kernel...] is for convolve_depthwise.
inline bool is_depthwise(const Shape& weight, int64_t groups) {
  return groups > 1 && weight[0] == groups && weight[1] == 1 && weight.size() <= 5;
}

// [batch, spatial..., channels] as float32, with contiguous channels and `padding` written out. It is `in`
// itself where that will do.
struct Image {
  Image(const Context& context, const Convolution& convolution, const Operand& in, const Shape& padding);

  const float* data;
  Shape strides;
  std::optional<Scratch<float>> storage;
};

// Where the results go: a row for each pixel, in row-major order.
struct Pixels {
  float* data;
  int64_t stride;
  const Epilogue& epilogue;
};

// In all of these, `in` is [batch, spatial..., channels], of any strides and type.

// Each group has a packed matrix of taps * channels rows, `group_stride` floats after the one before.
void convolve(const Context& context, const Convolution& convolution, const Pixels& out, const Operand& in,
              const RightMatrix& weight, int64_t group_stride);

// The gradient of the weight, as [outputs, kernel..., inputs], from that of the result, which is contiguous.
void correlate(const Context& context, const Convolution& convolution, float* out, const float* grad,
               const Operand& in);

// A 1 x 1 convolution that gives a depthwise one its input, a band at a time.
struct Expansion {
  int64_t in_channels;
  const float* weight;       // Packed.
  const Epilogue& epilogue;  // With no operands.
};
// For up to three spatial dimensions. The weight is a packed matrix of a row for each tap.
void convolve_depthwise(const Context& context, const Convolution& convolution, const Pixels& out,
                        const Operand& in, const float* weight, const Expansion* expansion = nullptr);

// The side of the results that a Winograd tile should give, or 0 where the plain method is faster.
// A weight that `varies` is transformed on each call.
int64_t winograd_side(const Convolution& convolution, bool varies);
// From [panels, 9 * inputs, width] to [panels, (side + 2)^2 * inputs, width].
void transform_weight(const Context& context, float* out, const float* packed, int64_t side, int64_t panels,
                      int64_t inputs, int64_t width);
// For 3 x 3 kernels with a stride of 1, and an image with no padding. It returns the pixels of `out` that
// need the plain method: those that screen_tiles picks, and the tiles in which a sum is not finite.
std::vector<int64_t> convolve_winograd(const Context& context, const Convolution& convolution,
                                       const Pixels& out, const Image& image, const float* weight,
                                       int64_t side);

// A weight that is not packed.
struct PlainFilters {
  RightMatrix matrix;       // A column for each output.
  bool has_taps_innermost;  // Down a column. Otherwise the channels are.
  const float* scales;      // One for each output, or null.
};
// Computes only those pixels of `out`. It is for two spatial dimensions, one group, a stride and a dilation
// of 1, and an image with no padding.
void convolve_at(const Context& context, const Convolution& convolution, const Pixels& out,
                 const Image& image, const PlainFilters& filters, std::span<const int64_t> pixels);

}  // namespace taper::detail::cpu
