// The float32 inner loops that `simd/` compiles once for each instruction set. Everything above them
// (strides, blocking, threads) is compiled once.
#pragma once

#include <cstdint>
#include <span>

#include "cpu/steps.h"

namespace taper::detail::cpu {

// A run of consecutive values in each row of A. A matrix has one; a convolution has one per tap.
struct Segment {
  int64_t offset, length;
};

// Rows of C, at most one panel wide: C = clamp(A * B + (bias or C) + residual).
struct Strip {
  int64_t rows, columns;
  const float* a;
  int64_t lda;
  const int64_t* row_offsets = nullptr;  // Where each row of A starts, in place of multiples of lda.
  std::span<const Segment> segments;
  const float* b;  // Readable up to a whole number of vectors in each row.
  int64_t ldb;
  float* c;
  int64_t ldc;
  bool accumulate = false;
  const float* bias = nullptr;
  const float* residual = nullptr;  // Laid out as C.
  bool clamp = false;
  float low = 0, high = 0;
  std::span<const float> upcoming = {};  // Prefetched evenly through the work.
};

// Pixels of a depthwise convolution, with channels innermost in every operand.
struct DepthwisePixels {
  int64_t pixels, channels;
  const float* in;
  const int64_t* pixel_offsets;
  std::span<const int64_t> tap_offsets;
  const float* weight;  // [taps, channels]
  const float* bias;    // May be null.
  float* out;
};

struct NormRow {
  float* out;
  const float* in;
  int64_t count;
  const float* weight;  // These two may be null.
  const float* bias;
  float eps;
  bool center;  // False for RMS norm.
};
struct Moments {
  float mean, rstd;
};

// What a softmax that arrives in blocks remembers of the earlier ones.
struct RunningSoftmax {
  float max, sum;
};

struct Kernels {
  int64_t lanes, max_panel_width;

  // Null where the step has no SIMD form.
  StepFunction (*step)(Step);

  void (*multiply)(const Strip&);
  void (*depthwise)(const DepthwisePixels&);
  // out[j] = dot(a, b + j * ldb), each of `length` values.
  void (*dots)(float* out, int64_t count, const float* a, const float* b, int64_t ldb, int64_t length);
  // out[j * ldo + i] = in[i * ldi + j]
  void (*transpose)(float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows, int64_t columns);
  void (*flush_subnormals)(float* out, const float* in, int64_t count);

  // With add, maximum or minimum.
  float (*reduce)(Step, const float* in, int64_t count);
  void (*softmax)(float* out, const float* in, int64_t count, bool log);
  Moments (*normalize)(const NormRow&);
  // Turns scores into exp(scale * score + bias - max). Returns the factor for what was summed before.
  float (*softmax_block)(float* scores, int64_t count, float scale, const float* bias, RunningSoftmax&);
};

// Those of the active instruction set.
const Kernels& kernels();

}  // namespace taper::detail::cpu
