// Float32 sums by channel, as training needs them for norms. They are added up in parts that follow from the
// shape, so a result does not depend on the number of threads.
#pragma once

#include <taper/shape.h>

#include "backends/cpu/kernels/axis.h"
#include "backends/cpu/kernels/kernels.h"

namespace taper::detail::cpu {

// In these two the axis is that of the channels.
void channel_moments(const Context& context, Axis axis, const float* in, float* variance, float* mean);
// The sums of a and of a * (b - center).
void channel_sums(const Context& context, Axis axis, const float* a, const float* b, const float* center,
                  float* total, float* product);

void normalize_backward(const Context& context, const NormGradient& rows);

// Has add(first, last, sums) add rows [first, last) to `width` zeroed sums, and totals those in `out`.
void sum_in_parts(const Context& context, int64_t rows, int64_t cost, int64_t width, float* out,
                  FunctionRef<void(int64_t, int64_t, float*)> add);

// The gradient of max pooling. The images are channels-last, and `shape` is [batch, channels, height, width].
void route_to_maxima(const Context& context, const Shape& shape, const std::vector<Taps>& taps, float* out,
                     const float* image, const float* grad);

}  // namespace taper::detail::cpu
