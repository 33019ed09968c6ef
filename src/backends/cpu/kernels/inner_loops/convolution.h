// The inner loops of the convolutions that are not plain matmuls. The channels lie in the lanes of a vector.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/inner_loops/epilogue_parts.h"

namespace taper::detail::cpu {

// Some output rows of a depthwise convolution, for some channels.
struct DepthwiseRows {
  int64_t rows;
  int64_t width;  // The output pixels in a row.
  int64_t channels;
  // [rows, kernel_rows]: the input row that each row of the kernel reads, or null for a row of the padding.
  // Each pixel must be readable up to a whole number of vectors.
  const float* const* tap_rows;
  int64_t kernel_rows;
  int64_t input_width;
  int64_t pixel_stride;
  // The kernel along a row.
  int64_t taps;
  int64_t stride;
  int64_t dilation;
  int64_t padding;
  const float* weight;
  int64_t weight_stride;  // The distance between two rows of the weight. It is a whole number of vectors.
  // Each output reads this many channels, which are neighbours in one vector. The weight has as many rows for
  // each tap. Groups need rows of at least 7 outputs.
  int64_t group_size;
  float* out;
  int64_t ldo;  // The distance between two output pixels.
  TileEpilogue epilogue;
  UpcomingRows final_out;
};

struct WeightedRow {
  const float* data;
  double weight;
};

// One output row of pooling or resizing. Each pixel combines the same taps in all of `rows`, which
// are [pixels, channels]. The three arrays are those of a Taps.
struct FilterRow {
  std::span<const WeightedRow> rows;
  int64_t channels;
  const int64_t* first_tap;
  const int64_t* tap_pixels;
  const double* tap_weights;
  int64_t outputs;
  float* out;
  int64_t out_stride;
};

// In Winograd's method F(side x side, 3 x 3), a tile of (side + 2)^2 pixels gives side^2 results. The side is
// 2 or 4. F(4 x 4) interpolates at 0, at these two points and their negatives, and at infinity. These points
// cause less rounding error than the usual 1 and 2.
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
  void (*sum_taps)(const FilterRow&);
  void (*maximum_of_taps)(const FilterRow&);
  void (*winograd_input)(const WinogradInput&);
  // Returns false if a sum is not finite.
  bool (*winograd_output)(const WinogradOutput&);
  // Writes each row's sum of squares and sum of magnitudes, from which Winograd's error is estimated.
  void (*measure_rows)(float* squares, float* magnitudes, const float* in, int64_t ldi, int64_t rows,
                       int64_t columns);
};

}  // namespace taper::detail::cpu
