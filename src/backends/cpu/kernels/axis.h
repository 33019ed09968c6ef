// Kernels along the middle axis of a contiguous [outer, length, inner] array of a compute type.
#pragma once

#include <vector>

#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "base/context.h"

namespace taper::detail::cpu {

struct Axis {
  int64_t outer, length, inner;
};

// Folds the axis, whose length is not 0, with add, mul, maximum, minimum or, for integers, xor. The input
// holds `stored`, which is converted a block at a time.
void reduce(const Context& context, PointwiseOp step, DType compute, Axis axis, void* out, std::byte* in,
            DType stored);

// How many of the bytes are not 0.
int64_t count_flags(const uint8_t* flags, int64_t length);

// Output i draws on inputs index[first[i]] to index[first[i + 1] - 1], with those weights.
struct Taps {
  std::vector<int64_t> first{0}, index;
  std::vector<double> weight;

  int64_t outputs() const { return static_cast<int64_t>(first.size()) - 1; }
  void add(int64_t input, double by);
  void end_output() { first.push_back(static_cast<int64_t>(index.size())); }
};

// Resizing and pooling: the weighted sum of each output's taps with add, or their maximum, which may
// also be of uint8.
void filter(const Context& context, PointwiseOp step, DType compute, Axis axis, const Taps& taps, void* out,
            const void* in);

}  // namespace taper::detail::cpu
