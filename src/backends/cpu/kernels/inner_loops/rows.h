// Inner loops over contiguous rows: pointwise operations, copies, reductions, softmax and norms.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "backends/cpu/kernels/pointwise/pointwise_ops.h"

namespace taper::detail::cpu {

// One row of a layer norm or an RMS norm.
struct NormRow {
  float* out;
  const float* in;
  int64_t count;
  const float* weight;  // May be null.
  const float* bias;    // May be null.
  float eps;
  bool center;  // False for RMS norm.
};

struct Moments {
  float mean;
  float rstd;  // The reciprocal of the standard deviation.
};

// The state of an online softmax, whose row arrives in blocks.
struct RunningSoftmax {
  float max;      // The maximum of the scores so far.
  float sum;      // The sum of their exponentials, relative to `max`.
  float rescale;  // The factor by which the last block changed the exponentials of the earlier blocks.
};

struct RowLoops {
  // These return the loop of a pointwise operation in float32 and in float64, or null if it has no SIMD form.
  PointwiseFunction (*float_pointwise)(PointwiseOp);
  PointwiseFunction (*double_pointwise)(PointwiseOp);
  // Any function of two bools, in the form out = c[0] ^ (c[1] & a) ^ (c[2] & b) ^ (c[3] & a & b).
  void (*combine_flags)(uint8_t* out, const uint8_t* a, const uint8_t* b, int64_t count,
                        std::array<bool, 4> c);

  // The next three move bits and compute nothing, so they serve any 32-bit type.
  //
  // out[j * ldo + i] = in[i * ldi + j]
  void (*transpose)(float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows, int64_t columns);
  // Copies `columns` values of each row, and pads the row with zeros to `width`, a whole number of vectors.
  void (*copy_rows)(float* out, int64_t width, const float* in, int64_t ldi, int64_t rows, int64_t columns);
  // Copies the rows that start at `offsets`, or if that is null at the multiples of `ldi`.
  void (*gather_rows)(float* out, int64_t ldo, const float* in, int64_t ldi, const int64_t* offsets,
                      int64_t rows, int64_t columns);
  // Copies the values, and returns whether one of them is subnormal.
  bool (*copy_finding_subnormals)(float* out, const float* in, int64_t count);

  // The operation is add, maximum or minimum.
  float (*reduce)(PointwiseOp, const float* in, int64_t count);
  double (*sum_doubles)(const double* in, int64_t count);
  void (*softmax)(float* out, const float* in, int64_t count, bool log);
  // Turns a block of each row of scores into exp(scale * (score - max)), and updates that row's state. The
  // scale must be positive.
  void (*softmax_block)(float* scores, int64_t stride, int64_t count, float scale, std::span<RunningSoftmax>);
  Moments (*normalize)(const NormRow&);
};

}  // namespace taper::detail::cpu
