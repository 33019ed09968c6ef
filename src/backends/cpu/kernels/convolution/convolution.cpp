// With the image padded, every output pixel reads the same offsets from its own starting point. That
// makes a convolution a matrix product whose left side is never written out.
#include "backends/cpu/kernels/convolution/convolution.h"

#include "backends/cpu/kernels/channels.h"
#include "backends/cpu/kernels/matmul/outer_products.h"

#include <algorithm>

#include "backends/cpu/kernels/pointwise/pointwise.h"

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

// Fills all of one image that lies outside its `size`, from spatial dimension `d` inwards.
void fill_border(float* image, const Shape& size, const Shape& padding, const Shape& strides, int64_t d,
                 float fill) {
  const int64_t stride = strides[d + 1];
  std::fill_n(image, padding[d] * stride, fill);
  std::fill_n(image + (padding[d] + size[d]) * stride, padding[d] * stride, fill);
  for (int64_t i = 0; d + 1 < size.size() && i < size[d]; ++i)
    fill_border(image + (padding[d] + i) * stride, size, padding, strides, d + 1, fill);
}

// The left side of the product: a row for each pixel of the result, made of runs of the image.
struct Patches {
  Patches(const Context& context, const Convolution& c, const Operand& in)
      : image(context, c, in, c.window.padding),
        taps(product(c.window.kernel)),
        pixels(c.batch * product(c.window.output)),
        tap_offsets(taps),
        runs(taps) {
    const Window& w = c.window;
    const Shape counts = Shape{c.batch} + w.output;
    Shape pixel_steps{image.strides[0]};
    Shape tap_steps;
    for (int64_t d = 0; d < w.input.size(); ++d) {
      pixel_steps.push_back(image.strides[d + 1] * w.stride[d]);
      tap_steps.push_back(image.strides[d + 1] * w.dilation[d]);
    }
    const std::optional<int64_t> even = even_stride(counts, pixel_steps);
    stride = even.value_or(0);
    if (!even) fill_offsets(pixel_offsets.emplace(pixels).data(), counts, pixel_steps);
    fill_offsets(tap_offsets.data(), w.kernel, tap_steps);
    const int64_t inputs = c.in_channels / c.groups;
    int64_t count = 0;
    for (const int64_t tap : std::span(tap_offsets.data(), taps)) {
      if (count > 0 && runs[count - 1].offset + runs[count - 1].length == tap)
        runs[count - 1].length += inputs;
      else
        runs[count++] = {tap, inputs};
    }
    segments = {runs.data(), runs.data() + count};
  }

  const int64_t* row_offsets() const { return pixel_offsets ? pixel_offsets->data() : nullptr; }

  Image image;
  int64_t taps, pixels, stride;
  Scratch<int64_t> tap_offsets;
  std::optional<Scratch<int64_t>> pixel_offsets;  // Where no stride will do.
  Scratch<Segment> runs;
  std::span<const Segment> segments;
};

void correlate_depthwise(const Context& context, const Convolution& c, float* out, const float* grad,
                         const Patches& p) {
  const int64_t channels = c.in_channels;
  const int64_t width = c.window.output.back();
  const int64_t step = p.image.strides[c.window.input.size()] * c.window.stride.back();
  const Scratch<float> sums(p.taps * channels);
  const auto add = [&](int64_t first, int64_t last, float* to) {
    for (int64_t pixel = first * width; pixel < last * width; pixel += width) {
      const float* row = p.image.data + (p.row_offsets() ? p.row_offsets()[pixel] : pixel * p.stride);
      for (int64_t tap = 0; tap < p.taps; ++tap) {
        kernels().sum_columns({width, channels, grad + pixel * channels, channels, row + p.tap_offsets[tap],
                               step, nullptr, nullptr, nullptr, to + tap * channels});
      }
    }
  };
  sum_in_parts(context, p.pixels / width, width * p.taps * channels / 4, p.taps * channels, sums.data(), add);
  kernels().transpose(out, p.taps, sums.data(), channels, p.taps, channels);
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
  for (int64_t n = 0; padded && n < c.batch; ++n)
    fill_border(copied + n * size, input, padding, strides, 0, c.fill);
  copy(context, Shape{c.batch} + input + Shape{c.in_channels},
       {reinterpret_cast<std::byte*>(copied + inside), DType::float32, strides}, in);
  data = copied;
}

void convolve(const Context& context, const Convolution& c, const Pixels& out, const Operand& in,
              const RightMatrix& weight, int64_t group_stride) {
  if (c.batch * product(c.window.output) == 0 || c.out_channels == 0) return;
  const Patches p(context, c, in);
  const int64_t inputs = c.in_channels / c.groups;
  const int64_t outputs = c.out_channels / c.groups;
  gemm(context, {p.pixels, outputs, p.taps * inputs, c.groups, p.row_offsets(), p.segments},
       [&](int64_t group) {
         GemmOperands g{p.image.data + group * inputs,
                        p.stride,
                        weight,
                        out.data + group * outputs,
                        out.stride,
                        &out.epilogue,
                        group * outputs};
         g.b.data += group * group_stride;
         return g;
       });
}

void correlate(const Context& context, const Convolution& c, float* out, const float* grad,
               const Operand& in) {
  const Patches p(context, c, in);
  const int64_t inputs = c.in_channels / c.groups;
  const int64_t outputs = c.out_channels / c.groups;
  if (inputs == 1 && outputs == 1) return correlate_depthwise(context, c, out, grad, p);
  const int64_t n = p.taps * inputs;
  context.parallel_for(c.groups, outputs * n * p.pixels / 16, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      sum_outer_products(
          c.groups == 1 ? context : Context::serial(),
          {outputs, n, p.pixels, grad + group * outputs, c.out_channels, p.image.data + group * inputs,
           p.stride, out + group * outputs * n, p.row_offsets(), p.segments});
    }
  });
}

}  // namespace taper::detail::cpu
