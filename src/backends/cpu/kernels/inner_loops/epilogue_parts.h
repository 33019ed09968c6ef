// The parts of an Epilogue (matmul/epilogue.h) that inner loops apply themselves, before they store a sum.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/inner_loops/quantization.h"

namespace taper::detail::cpu {

// The part that every kernel applies to a tile of sums: clamp(sum + bias + residual, low, high). A null
// pointer leaves its term out.
struct TileEpilogue {
  const float* bias = nullptr;      // One value for each column.
  const float* residual = nullptr;  // A matrix of the result's shape.
  int64_t residual_stride = 0;
  bool clamp = false;
  float low = 0;
  float high = 0;
};

// A matrix of the result's shape that an epilogue's program will read or write. The kernel prefetches it
// along with its own work, unless it is null.
struct UpcomingRows {
  const float* data = nullptr;
  int64_t stride = 0;
};

// The part that a matmul of bytes adds. Before the TileEpilogue, each integer sum becomes the float
//
//   (sum - input_zero * column_sum) * input_scale * column_scale + (residual - residual_zero) *
//   residual_scale
//
// where column_scale is the weight's. After the whole epilogue, the result may be quantized to a byte again.
struct QuantizedEpilogue {
  const int32_t* column_sums = nullptr;  // The sum of each column of B.

  // The quantization of A: one scale and zero point for each row if `per_row`, or else one for all rows.
  const float* input_scales = nullptr;
  const int32_t* input_zeros = nullptr;
  bool per_row = false;

  const uint8_t* residual = nullptr;  // Null, or a matrix of the result's shape.
  int64_t residual_stride = 0;
  float residual_scale = 0;
  int32_t residual_zero = 0;

  uint8_t* out = nullptr;  // If this is not null, it takes the quantized results, and C is not written.
  int64_t out_stride = 0;
  Quantizer quantizer = {};
};

}  // namespace taper::detail::cpu
