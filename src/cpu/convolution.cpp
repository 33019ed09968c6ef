// With the image padded, every output pixel reads the same offsets from its own starting point. That
// makes a convolution a matrix product whose left side is never written out.
#include "cpu/convolution.h"

#include <algorithm>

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

// Zeroes all of one image that lies outside its `size`, from spatial dimension `d` inwards.
void zero_border(float* image, const Shape& size, const Shape& padding, const Shape& strides, int64_t d) {
  const int64_t stride = strides[d + 1];
  std::fill_n(image, padding[d] * stride, 0.0F);
  std::fill_n(image + (padding[d] + size[d]) * stride, padding[d] * stride, 0.0F);
  for (int64_t i = 0; d + 1 < size.size() && i < size[d]; ++i)
    zero_border(image + (padding[d] + i) * stride, size, padding, strides, d + 1);
}

}  // namespace

Image::Image(const Context& context, const Convolution& c, const Operand& in, const Shape& padding)
    : data(reinterpret_cast<const float*>(in.data)), strides(in.strides) {
  const Shape& input = c.window.input;
  const bool padded = std::ranges::any_of(padding, [](int64_t p) { return p != 0; });
  if (!padded && in.dtype == DType::float32 && (strides.back() == 1 || c.in_channels == 1)) return;
  int64_t size = c.in_channels;
  int64_t inside = 0;
  strides.back() = 1;
  for (int64_t d = input.size() - 1; d >= 0; --d) {
    strides[d + 1] = size;
    inside += size * padding[d];
    size = checked_mul(size, input[d] + 2 * padding[d]);
  }
  strides[0] = size;
  float* const copied = storage.emplace(checked_mul(size, c.batch)).data();
  for (int64_t n = 0; padded && n < c.batch; ++n) zero_border(copied + n * size, input, padding, strides, 0);
  copy(context, Shape{c.batch} + input + Shape{c.in_channels},
       {reinterpret_cast<std::byte*>(copied + inside), DType::float32, strides}, in);
  data = copied;
}

void convolve(const Context& context, const Convolution& c, const Pixels& out, const Operand& in,
              const RightMatrix& weight, int64_t group_stride) {
  const Window& w = c.window;
  const int64_t pixels = c.batch * product(w.output);
  if (pixels == 0 || c.out_channels == 0) return;
  const Image image(context, c, in, w.padding);
  const Shape counts = Shape{c.batch} + w.output;
  Shape pixel_steps{image.strides[0]};
  Shape tap_steps;
  for (int64_t d = 0; d < w.input.size(); ++d) {
    pixel_steps.push_back(image.strides[d + 1] * w.stride[d]);
    tap_steps.push_back(image.strides[d + 1] * w.dilation[d]);
  }
  const std::optional<int64_t> lda = even_stride(counts, pixel_steps);
  const int64_t taps = product(w.kernel);
  const Scratch<int64_t> offsets(taps + (lda ? 0 : pixels));
  fill_offsets(offsets.data(), w.kernel, tap_steps);
  if (!lda) fill_offsets(offsets.data() + taps, counts, pixel_steps);

  const int64_t inputs = c.in_channels / c.groups;
  const int64_t outputs = c.out_channels / c.groups;
  const Scratch<Segment> segments(taps);
  int64_t count = 0;
  for (const int64_t tap : std::span(offsets.data(), taps)) {
    if (count > 0 && segments[count - 1].offset + segments[count - 1].length == tap)
      segments[count - 1].length += inputs;
    else
      segments[count++] = {tap, inputs};
  }
  const GemmShape shape{pixels,
                        outputs,
                        taps * inputs,
                        c.groups,
                        lda ? nullptr : offsets.data() + taps,
                        std::span(segments.data(), count)};
  gemm(context, shape, [&](int64_t group) {
    GemmOperands g{image.data + group * inputs,
                   lda.value_or(0),
                   weight,
                   out.data + group * outputs,
                   out.stride,
                   &out.epilogue,
                   group * outputs};
    g.b.data += group * group_stride;
    return g;
  });
}

}  // namespace taper::detail::cpu
