// Convolution over any number of spatial dimensions, with the channels innermost. The results form a matrix
// with a row for each output pixel, in row-major order.
//
// Wherever a function takes an Operand `in`, that is [batch, spatial..., channels], of any strides and type.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/memory.h"

namespace taper::detail::cpu {

// How a kernel slides over an image. Each list has an entry for each spatial dimension.
struct Window {
  Shape input;
  Shape kernel;
  Shape stride;
  Shape padding;
  Shape dilation;
  Shape output;
};

struct Convolution {
  Window window;
  int64_t batch;
  int64_t in_channels;
  int64_t out_channels;
  int64_t groups;
  // An input of bytes or of bfloat16 is given as an Operand of float32, whose elements are really words. Each
  // word then counts as one of `in_channels`.
  NumberFormat input_format = NumberFormat::float32;
  Word padding_word{};  // For bytes, the zero point four times.
};

// Whether a weight of [outputs, inputs, kernel...] is one for convolve_depthwise().
inline bool is_depthwise(const Shape& weight, int64_t groups) {
  return groups > 1 && weight[0] == groups && weight[1] == 1 && weight.size() <= 5;
}

// The input as float32 with contiguous channels, and with `padding` written out around it. It is a view of
// `in` where that needs no copy.
struct Image {
  Image(const Context& context, const Convolution& convolution, const Operand& in, const Shape& padding);

  const float* data;
  Shape strides;
  std::optional<Scratch<float>> storage;
};

// The plain method, as a matmul for each group. `weight` is the first group's matrix, with a row for each tap
// and input channel. The matrices of the other groups follow it.
void convolve(const Context& context, const Convolution& convolution, const ResultMatrix& out,
              const Operand& in, const PackedWeight& weight);

// Whether so many of the taps fall on the padding that convolve_sparse_taps() is faster. convolve() calls
// that for a plain float32 weight.
bool has_sparse_taps(const Convolution& convolution);
void convolve_sparse_taps(const Context& context, const Convolution& convolution, const ResultMatrix& out,
                          const Operand& in, const PackedWeight& weight);

// Scales the sums of one pixel unless `scales` is null, applies the epilogue, and writes the results. It
// overwrites `sums`.
void store_pixel(const ResultMatrix& out, int64_t pixel, float* sums, const float* scales, int64_t channels);

// Writes the gradient of the weight, as [outputs, kernel..., inputs]. `grad` is the contiguous gradient of
// the result.
void correlate(const Context& context, const Convolution& convolution, float* out, const float* grad,
               const Operand& in);

// A 1 x 1 convolution whose result is the input of a depthwise one, as in an inverted residual block.
struct Expansion {
  PackedWeight weight;       // Float32 or bfloat16, as the input is.
  const Epilogue& epilogue;  // It must have no operands.
};

// For up to three spatial dimensions. The weight is float32, with a row for each tap and a column for each
// channel. With narrow groups, it has a row for each tap and channel of a group.
void convolve_depthwise(const Context& context, const Convolution& convolution, const ResultMatrix& out,
                        const Operand& in, const PackedWeight& weight, const Expansion* expansion = nullptr);

// Whether a weight of that shape has groups of so few channels that several fit one vector. The depthwise
// kernel then fills its vectors, where a matmul for each group would not. convolve() chooses it for a plain
// float32 weight.
bool has_narrow_groups(const Shape& weight, int64_t groups);

// Returns the side of the Winograd tile that a cost model finds fastest, which is 2 or 4, or 0 for the plain
// method. A weight that `varies` must be transformed on each call. With `may_round`, the plain method would
// take bfloat16.
int64_t winograd_side(const Convolution& convolution, bool varies, bool may_round);

// Transforms a packed float32 weight of 3 x 3 taps and `outputs` columns for Winograd's method. The result
// has the same layout, with (side + 2)^2 points in place of the 9 taps.
void transform_weight(const Context& context, float* out, const PackedWeight& weight, int64_t outputs,
                      int64_t side);

// Winograd's method, for a 3 x 3 kernel with a stride of 1. `image` has no padding. It returns the pixels of
// `out` that the caller must compute again with convolve_at(): those whose rounding error could be too large,
// and those of the tiles in which a sum is not finite.
std::vector<int64_t> convolve_winograd(const Context& context, const Convolution& convolution,
                                       const ResultMatrix& out, const Image& image,
                                       const PackedWeight& weight, int64_t side);

// A float32 weight that is not packed.
struct PlainFilters {
  StridedMatrix matrix;     // It has a column for each output channel.
  bool has_taps_innermost;  // Whether a column is [inputs, taps]. Otherwise it is [taps, inputs].
  const float* scales;      // Null, or a factor for each output channel.
};

// Computes only the given pixels of `out`. It is for two spatial dimensions, one group, and a stride and a
// dilation of 1. `image` has no padding.
void convolve_at(const Context& context, const Convolution& convolution, const ResultMatrix& out,
                 const Image& image, const PlainFilters& filters, std::span<const int64_t> pixels);

}  // namespace taper::detail::cpu
