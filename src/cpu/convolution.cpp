// With the image padded, every output pixel reads the same offsets from its own starting point. That
// makes a convolution a matrix product whose left side is never written out.
#include "cpu/convolution.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/memory.h"
#include "cpu/pointwise.h"

namespace taper::detail::cpu {
namespace {

// Writes sum(position[d] * steps[d]) for every position in `counts`, in row-major order.
void fill_offsets(int64_t* out, const Shape& counts, const Shape& steps) {
  out[0] = 0;
  for (int64_t d = counts.size() - 1, filled = 1; d >= 0; filled *= counts[d--]) {
    for (int64_t i = 1; i < counts[d]; ++i) {
      for (int64_t j = 0; j < filled; ++j) out[i * filled + j] = out[j] + i * steps[d];
    }
  }
}

// Zeroes all of one image that lies outside the window's input, from spatial dimension `d` inwards.
void zero_border(float* image, const Window& w, const Shape& strides, int64_t d) {
  const int64_t stride = strides[d + 1];
  std::fill_n(image, w.padding[d] * stride, 0.0F);
  std::fill_n(image + (w.padding[d] + w.input[d]) * stride, w.padding[d] * stride, 0.0F);
  for (int64_t i = 0; d + 1 < w.input.size() && i < w.input[d]; ++i)
    zero_border(image + (w.padding[d] + i) * stride, w, strides, d + 1);
}

// The input as float32, with its padding written out and its channels contiguous.
struct Image {
  Image(const Context& context, const Convolution& c, const Operand& in)
      : data(reinterpret_cast<const float*>(in.data)), strides(in.strides) {
    const Window& w = c.window;
    const bool padded = std::ranges::any_of(w.padding, [](int64_t p) { return p != 0; });
    if (!padded && in.dtype == DType::float32 && (strides.back() == 1 || c.in_channels == 1)) return;
    int64_t size = c.in_channels;
    int64_t inside = 0;
    strides.back() = 1;
    for (int64_t d = w.input.size() - 1; d >= 0; --d) {
      strides[d + 1] = size;
      inside += size * w.padding[d];
      size = checked_mul(size, w.input[d] + 2 * w.padding[d]);
    }
    strides[0] = size;
    storage = Scratch<float>(checked_mul(size, c.batch));
    for (int64_t n = 0; padded && n < c.batch; ++n) zero_border(storage.data() + n * size, w, strides, 0);
    copy(context, Shape{c.batch} + w.input + Shape{c.in_channels},
         {reinterpret_cast<std::byte*>(storage.data() + inside), DType::float32, strides}, in);
    data = storage.data();
  }

  const float* data;
  Shape strides;
  Scratch<float> storage{0};
};

}  // namespace

void convolve(const Context& context, const Convolution& c, float* out, const Operand& in,
              const RightMatrix& weight, int64_t group_stride, const Epilogue& epilogue) {
  const Window& w = c.window;
  const int64_t pixels = c.batch * product(w.output);
  if (pixels == 0 || c.out_channels == 0) return;
  const Image image(context, c, in);
  Shape pixel_steps{image.strides[0]};
  Shape tap_steps;
  for (int64_t d = 0; d < w.input.size(); ++d) {
    pixel_steps.push_back(image.strides[d + 1] * w.stride[d]);
    tap_steps.push_back(image.strides[d + 1] * w.dilation[d]);
  }
  const int64_t taps = product(w.kernel);
  const Scratch<int64_t> offsets(pixels + taps);
  const std::span<int64_t> tap_offsets(offsets.data() + pixels, taps);
  fill_offsets(offsets.data(), Shape{c.batch} + w.output, pixel_steps);
  fill_offsets(tap_offsets.data(), w.kernel, tap_steps);

  if (c.is_depthwise()) {
    const int64_t channels = c.out_channels;
    const int64_t block = round_up(ceil_div(4096, channels), 7);  // The epilogue finds it in L1.
    context.parallel_for(pixels, channels * taps / 4, [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += block) {
        const int64_t count = std::min(block, end - begin);
        float* result = out + begin * channels;
        kernels().depthwise({count, channels, image.data, offsets.data() + begin, tap_offsets, weight.data,
                             epilogue.bias, result});
        Epilogue part = epilogue;
        if (part.residual) part.residual += begin * channels;
        finish(part, result, count, channels, channels);
      }
    });
    return;
  }

  const int64_t inputs = c.in_channels / c.groups;
  const int64_t outputs = c.out_channels / c.groups;
  std::vector<Segment> segments;
  for (const int64_t tap : tap_offsets) {
    if (!segments.empty() && segments.back().offset + segments.back().length == tap)
      segments.back().length += inputs;
    else
      segments.push_back({tap, inputs});
  }
  gemm(context, {pixels, outputs, taps * inputs, c.groups, offsets.data(), segments}, [&](int64_t group) {
    GemmOperands g{image.data + group * inputs, 0, weight, out + group * outputs, c.out_channels, epilogue};
    g.b.data += group * group_stride;
    if (g.epilogue.bias) g.epilogue.bias += group * outputs;
    if (g.epilogue.residual) g.epilogue.residual += group * outputs;
    return g;
  });
}

}  // namespace taper::detail::cpu
