// Reductions and filters along the middle axis of a contiguous [outer, length, inner] array.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "base/context.h"

namespace taper::detail::cpu {

struct Axis {
  int64_t outer;
  int64_t length;
  int64_t inner;
};

// Reduces the axis, whose length must not be 0, with add, mul, maximum, minimum or, for integers,
// bitwise_xor. The input has the type `stored`, and is converted to `compute` a block at a time. The output
// has the type `compute`.
void reduce(const Context& context, PointwiseOp op, DType compute, Axis axis, void* out, std::byte* in,
            DType stored);

// Returns how many of the bytes are not 0.
int64_t count_flags(const uint8_t* flags, int64_t length);

// A sparse matrix from the inputs along an axis to the outputs, in compressed rows. The taps of output i are
// the entries of `index` and `weight` from first[i] up to first[i + 1].
struct Taps {
  int64_t outputs() const { return static_cast<int64_t>(first.size()) - 1; }
  // Adds a tap to the output that is being built.
  void add(int64_t input, double factor);
  void end_output() { first.push_back(static_cast<int64_t>(index.size())); }

  std::vector<int64_t> first{0};
  std::vector<int64_t> index;
  std::vector<double> weight;
};

// One dimension of resizing or pooling. With add, each output is the weighted sum of its taps. With maximum,
// it is their maximum, and `compute` may also be uint8.
void filter(const Context& context, PointwiseOp op, DType compute, Axis axis, const Taps& taps, void* out,
            const void* in);

// A float32 image whose channels are innermost. The pixels of the input are contiguous.
struct ChannelsLastImage {
  int64_t batch;
  int64_t height;
  int64_t width;
  int64_t channels;
  const float* in;
  float* out;
  int64_t out_stride;  // The distance between two pixels of the output.
};

// Whether filter_pixels() is faster than two calls of filter(). It reads every tap of each window.
bool repays_filtering_pixels(const Taps& rows, const Taps& columns, int64_t channels);
// Both dimensions at once, with no image in between.
void filter_pixels(const Context& context, PointwiseOp op, const ChannelsLastImage& image, const Taps& rows,
                   const Taps& columns);

}  // namespace taper::detail::cpu
