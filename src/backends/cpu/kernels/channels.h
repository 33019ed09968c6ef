// The float32 kernels of training that sum by channel, as the gradients of norms do, and the gradient of max
// pooling. Sums are added up in parts that follow from the shape, so a result does not depend on the number
// of threads.
#pragma once

#include <taper/shape.h>

#include "backends/cpu/kernels/axis.h"
#include "backends/cpu/kernels/kernels.h"

namespace taper::detail::cpu {

// Writes each channel's mean and biased variance. The middle axis is that of the channels.
void channel_moments(const Context& context, Axis axis, const float* in, float* variance, float* mean);
// Writes each channel's sum of `a` to `total`, and its sum of a * (b - center) to `product`.
void channel_sums(const Context& context, Axis axis, const float* a, const float* b, const float* center,
                  float* total, float* product);

// Writes the gradients of a layer norm's or an RMS norm's input, weight and bias.
void normalize_backward(const Context& context, const NormGradient& rows);

// Sums rows on several threads. add(begin, end, sums) must add rows [begin, end) to `width` sums that start
// at 0. Their totals go to `out`. `cost` is the work of one row.
void sum_in_parts(const Context& context, int64_t rows, int64_t cost, int64_t width, float* out,
                  FunctionRef<void(int64_t, int64_t, float*)> add);

// The gradient of max pooling. The images are channels-last, and `shape` is [batch, channels, height, width].
void route_to_maxima(const Context& context, const Shape& shape, const std::vector<Taps>& taps, float* out,
                     const float* image, const float* grad);

}  // namespace taper::detail::cpu
