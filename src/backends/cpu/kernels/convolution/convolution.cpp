// Once the image is padded, every output pixel reads the same offsets from its own starting point. That makes
// a convolution a matmul whose left side is never written out.
#include "backends/cpu/kernels/convolution/convolution.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/kernels/channels.h"
#include "backends/cpu/kernels/matmul/outer_products.h"
#include "backends/cpu/kernels/pointwise/pointwise.h"

namespace taper::detail::cpu {
namespace {

// Writes the sum of position[d] * steps[d] for every position below `counts`, in row-major order.
void fill_offsets(int64_t* out, const Shape& counts, const Shape& steps) {
  out[0] = 0;
  int64_t filled = 1;
  for (int64_t d = counts.size() - 1; d >= 0; --d) {
    for (int64_t i = 1; i < counts[d]; ++i) {
      for (int64_t j = 0; j < filled; ++j) out[i * filled + j] = out[j] + i * steps[d];
    }
    filled *= counts[d];
  }
}

// Fills the padding around some slices of spatial dimension `d` of one image, and inside them. `size` is the
// image's without the padding.
void fill_border(float* image, const Shape& size, const Shape& padding, const Shape& strides, int64_t d,
                 ItemRange slices, float fill) {
  const int64_t stride = strides[d + 1];
  if (slices.begin == 0) std::fill_n(image, padding[d] * stride, fill);
  if (slices.end == size[d]) std::fill_n(image + (padding[d] + size[d]) * stride, padding[d] * stride, fill);
  if (d + 1 == size.size()) return;
  for (int64_t i = slices.begin; i < slices.end; ++i)
    fill_border(image + (padding[d] + i) * stride, size, padding, strides, d + 1, {0, size[d + 1]}, fill);
}

// The matrix that im2col would write, described by offsets into the padded image. It has a row for each
// output pixel, and the channels of the first group.
struct Patches {
  Patches(const Context& context, const Convolution& c, const Operand& in)
      : image(context, c, in, c.window.padding),
        taps(product(c.window.kernel)),
        pixels(c.batch * product(c.window.output)),
        tap_offsets(taps),
        segment_storage(taps) {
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
    join_taps(c.in_channels / c.groups);
  }

  // Makes one segment of each run of taps whose channels follow each other in memory.
  void join_taps(int64_t channels) {
    int64_t count = 0;
    for (const int64_t tap : std::span(tap_offsets.data(), taps)) {
      Segment* const last = count > 0 ? &segment_storage[count - 1] : nullptr;
      if (last && last->offset + last->length == tap) {
        last->length += channels;
      } else {
        segment_storage[count] = {tap, channels};
        ++count;
      }
    }
    segments = {segment_storage.data(), segment_storage.data() + count};
  }

  const int64_t* row_offsets() const { return pixel_offsets ? pixel_offsets->data() : nullptr; }
  const float* row(int64_t pixel) const {
    return image.data + (pixel_offsets ? (*pixel_offsets)[pixel] : pixel * stride);
  }

  Image image;
  int64_t taps;
  int64_t pixels;
  int64_t stride;  // The distance between two rows, if they are evenly spaced.
  Scratch<int64_t> tap_offsets;
  std::optional<Scratch<int64_t>> pixel_offsets;  // Where each row starts, if they are not evenly spaced.
  Scratch<Segment> segment_storage;
  std::span<const Segment> segments;
};

// With one channel in each group, a tap's gradient is a sum of elementwise products over the pixels.
void correlate_depthwise(const Context& context, const Convolution& c, float* out, const float* grad,
                         const Patches& patches) {
  const int64_t channels = c.in_channels;
  const int64_t taps = patches.taps;
  const int64_t width = c.window.output.back();
  const int64_t pixel_step = patches.image.strides[c.window.input.size()] * c.window.stride.back();
  const auto add_output_rows = [&](int64_t begin, int64_t end, float* sums) {
    for (int64_t pixel = begin * width; pixel < end * width; pixel += width) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        kernels().sum_columns({.rows = width,
                               .columns = channels,
                               .a = grad + pixel * channels,
                               .lda = channels,
                               .b = patches.row(pixel) + patches.tap_offsets[tap],
                               .ldb = pixel_step,
                               .product = sums + tap * channels});
      }
    }
  };
  const Scratch<float> sums(taps * channels);
  sum_in_parts(context, patches.pixels / width, width * taps * channels / 4, taps * channels, sums.data(),
               add_output_rows);
  kernels().transpose(out, taps, sums.data(), channels, taps, channels);
}

// Puts the groups of the weight side by side, as the depthwise kernel reads them.
void convolve_narrow_groups(const Context& context, const Convolution& c, const ResultMatrix& out,
                            const Operand& in, const PackedWeight& groups) {
  const int64_t size = c.out_channels / c.groups;
  const int64_t width = panel_width(c.out_channels);
  const int64_t count = ceil_div(c.out_channels, width) * groups.depth * width;
  const Scratch<float> joined(count);
  if (c.out_channels % width != 0) std::fill_n(joined.data(), count, 0.0F);
  context.parallel_for(c.groups, 4 * groups.depth, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      const int64_t channel = group * size;
      kernels().gather_rows(&joined[channel / width * groups.depth * width + channel % width], width,
                            reinterpret_cast<const float*>(groups.panel(group)), groups.layout.width, nullptr,
                            groups.depth, size);
    }
  });
  convolve_depthwise(context, c, out, in,
                     packed_weight(joined.data(), NumberFormat::float32, groups.depth, c.out_channels));
}

}  // namespace

bool has_narrow_groups(const Shape& weight, int64_t groups) {
  const int64_t size = weight[1];
  return groups > 1 && weight.size() > 2 && weight.size() <= 5 && weight[0] == groups * size && size > 1 &&
         size < kernels().lanes && kernels().lanes % size == 0;
}

Image::Image(const Context& context, const Convolution& c, const Operand& in, const Shape& padding)
    : data(reinterpret_cast<const float*>(in.data)), strides(in.strides) {
  const Shape& input = c.window.input;
  const bool is_padded = std::ranges::any_of(padding, [](int64_t p) { return p != 0; });
  if (!is_padded && in.dtype == DType::float32 && (strides.back() == 1 || c.in_channels == 1)) return;

  int64_t image_size = c.in_channels;
  int64_t first_pixel = 0;  // The offset of the first pixel that is not padding.
  strides.back() = 1;
  for (int64_t d = input.size() - 1; d >= 0; --d) {
    strides[d + 1] = image_size;
    first_pixel += image_size * padding[d];
    image_size = checked_mul(image_size, input[d] + 2 * padding[d]);
  }
  strides[0] = image_size;
  float* const copied = storage.emplace(checked_mul(image_size, c.batch)).data();
  data = copied;
  const auto fill = std::bit_cast<float>(c.padding_word);
  const Shape whole = Shape{c.batch} + input + Shape{c.in_channels};
  const Operand inside{reinterpret_cast<std::byte*>(copied + first_pixel), DType::float32, strides};
  if (!is_padded || product(input) == 0) {
    if (is_padded) std::fill_n(copied, image_size * c.batch, fill);
    copy(context, whole, inside, in);
    return;
  }
  // Each thread pads the slices of the first spatial dimension that it copies.
  context.parallel_for(c.batch * input[0], strides[1], [&](int64_t slice, int64_t end) {
    while (slice < end) {
      const int64_t n = slice / input[0];
      const int64_t first = slice % input[0];
      Shape part = whole;
      part[0] = 1;
      part[1] = std::min(input[0] - first, end - slice);
      fill_border(copied + n * image_size, input, padding, strides, 0, {first, first + part[1]}, fill);
      copy(Context::serial(), part, {inside.at(n * strides[0] + first * strides[1]), DType::float32, strides},
           {in.at(n * in.strides[0] + first * in.strides[1]), in.dtype, in.strides});
      slice += part[1];
    }
  });
}

void convolve(const Context& context, const Convolution& c, const ResultMatrix& out, const Operand& in,
              const PackedWeight& weight) {
  if (c.batch * product(c.window.output) == 0 || c.out_channels == 0) return;
  const bool is_plain_float32 = weight.layout.is_plain() && weight.layout.format == NumberFormat::float32;
  if (is_plain_float32 && has_sparse_taps(c)) return convolve_sparse_taps(context, c, out, in, weight);
  const int64_t inputs = c.in_channels / c.groups;
  const int64_t outputs = c.out_channels / c.groups;
  if (is_plain_float32 && has_narrow_groups(Shape{c.out_channels, inputs} + c.window.kernel, c.groups) &&
      c.window.output.back() >= 7)
    return convolve_narrow_groups(context, c, out, in, weight);
  const Patches patches(context, c, in);
  const int64_t panels_in_group = ceil_div(outputs, weight.layout.width);
  const GemmShape shape{.m = patches.pixels,
                        .n = outputs,
                        .k = patches.taps * inputs,
                        .batch = c.groups,
                        .row_offsets = patches.row_offsets(),
                        .segments = patches.segments};
  gemm(context, shape, [&](int64_t group) {
    PackedWeight filters = weight;
    filters.data = weight.panel(group * panels_in_group);
    return GemmOperands{.a = {as_words(patches.image.data + group * inputs), patches.stride, c.input_format},
                        .b = filters,
                        .c = out.data + group * outputs,
                        .ldc = out.stride,
                        .epilogue = &out.epilogue,
                        .first_column = group * outputs};
  });
}

void correlate(const Context& context, const Convolution& c, float* out, const float* grad,
               const Operand& in) {
  const Patches patches(context, c, in);
  const int64_t inputs = c.in_channels / c.groups;
  const int64_t outputs = c.out_channels / c.groups;
  if (inputs == 1 && outputs == 1) return correlate_depthwise(context, c, out, grad, patches);
  const int64_t filter_size = patches.taps * inputs;
  const int64_t cost = outputs * filter_size * patches.pixels / 16;
  // The threads share the groups, or if there is only one, its matmul.
  const Context in_group = c.groups == 1 ? context : Context::serial();
  context.parallel_for(c.groups, cost, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      sum_outer_products(in_group, {.m = outputs,
                                    .n = filter_size,
                                    .k = patches.pixels,
                                    .a = grad + group * outputs,
                                    .lda = c.out_channels,
                                    .b = patches.image.data + group * inputs,
                                    .ldb = patches.stride,
                                    .c = out + group * outputs * filter_size,
                                    .row_offsets = patches.row_offsets(),
                                    .segments = patches.segments});
    }
  });
}

}  // namespace taper::detail::cpu
