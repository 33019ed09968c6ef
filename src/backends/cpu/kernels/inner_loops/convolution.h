// The inner loops of the convolutions that are not plain matmuls. The channels lie in the lanes of a vector.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/inner_loops/epilogue_parts.h"

namespace taper::detail::cpu {

// Some output rows of a depthwise convolution, for some channels. The input has its padding written out.
struct DepthwiseRows {
  int64_t rows;
  int64_t width;  // The output pixels in a row.
  int64_t channels;
  // The floats that one pixel of the input, or one tap of the weight, takes. It is a whole number of vectors.
  int64_t pixel_stride;
  const float* in;
  int64_t row_step;                   // The distance from the input of one output row to that of the next.
  std::span<const int64_t> tap_rows;  // The offset at which each row of the kernel reads.
  // The kernel along a row.
  int64_t taps;
  int64_t stride;
  int64_t dilation;
  const float* weight;
  float* out;
  int64_t ldo;  // The distance between two output pixels.
  TileEpilogue epilogue;
};

// In Winograd's method F(side x side, 3 x 3), a tile of (side + 2)^2 pixels gives side^2 results. The side is
// 2 or
// 4. F(4 x 4) interpolates at 0, at these two points and their negatives, and at infinity. These points cause
// less rounding error than the usual 1 and 2.
inline constexpr float kWinogradNear = 0.625F;
inline constexpr float kWinogradFar = 1.5F;

// One tile of the image, to be transformed.
struct WinogradInput {
  int64_t side;
  int64_t channels;
  const float* const* pixels;  // In row-major order.
  float* out;                  // It takes whole vectors.
  int64_t stride;              // The distance between two transformed pixels.
};

// The products of one tile, to be transformed back.
struct WinogradOutput {
  int64_t side;
  int64_t channels;
  const float* in;
  int64_t stride;  // The distance between two transformed pixels.
  // The tile's results that lie inside the output image.
  int64_t rows;
  int64_t columns;
  int64_t image_width;
  float* out;
  int64_t ldo;  // The distance between two output pixels.
  TileEpilogue epilogue;
};

struct ConvolutionLoops {
  void (*depthwise)(const DepthwiseRows&);
  void (*winograd_input)(const WinogradInput&);
  // Returns false if a sum is not finite.
  bool (*winograd_output)(const WinogradOutput&);
  // Writes each row's sum of squares and sum of magnitudes, from which Winograd's error is estimated.
  void (*measure_rows)(float* squares, float* magnitudes, const float* in, int64_t ldi, int64_t rows,
                       int64_t columns);
};

}  // namespace taper::detail::cpu
