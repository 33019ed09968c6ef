// A convolution in which most taps fall on the padding, as with a wide dilation on a small image. Each tap is
// a matmul of its own, over just the pixels at which it lies inside the image.
#include <algorithm>

#include "backends/cpu/kernels/convolution/convolution.h"
#include "backends/cpu/kernels/kernels.h"

namespace taper::detail::cpu {
namespace {

// Returns the outputs along dimension `d` at which that tap reads the image.
ItemRange outputs_inside(const Window& w, int64_t d, int64_t tap) {
  const int64_t offset = tap * w.dilation[d] - w.padding[d];
  const int64_t begin = std::min(ceil_div(std::max<int64_t>(-offset, 0), w.stride[d]), w.output[d]);
  const int64_t end = ceil_div(std::max<int64_t>(w.input[d] - offset, 0), w.stride[d]);
  return {begin, std::clamp(end, begin, w.output[d])};
}

// Lists the output pixels at which one tap reads the image, and where in the image it reads. It returns their
// number.
int64_t list_pixels(const Convolution& c, const Image& image, int64_t tap_y, int64_t tap_x, int64_t* pixels,
                    int64_t* offsets) {
  const Window& w = c.window;
  const ItemRange rows = outputs_inside(w, 0, tap_y);
  const ItemRange columns = outputs_inside(w, 1, tap_x);
  int64_t count = 0;
  for (int64_t n = 0; n < c.batch; ++n) {
    for (int64_t y = rows.begin; y < rows.end; ++y) {
      for (int64_t x = columns.begin; x < columns.end; ++x, ++count) {
        pixels[count] = (n * w.output[0] + y) * w.output[1] + x;
        offsets[count] = n * image.strides[0] +
                         (y * w.stride[0] + tap_y * w.dilation[0] - w.padding[0]) * image.strides[1] +
                         (x * w.stride[1] + tap_x * w.dilation[1] - w.padding[1]) * image.strides[2];
      }
    }
  }
  return count;
}

}  // namespace

bool has_sparse_taps(const Convolution& c) {
  const Window& w = c.window;
  // With few channels, adding up the taps' results would cost more than skipping the padding saves.
  constexpr int64_t kMinChannels = 64;
  if (w.kernel.size() != 2 || c.groups != 1 || c.in_channels < kMinChannels) return false;
  double share_inside = 1;
  for (int64_t d = 0; d < 2; ++d) {
    int64_t inside = 0;
    for (int64_t tap = 0; tap < w.kernel[d]; ++tap) inside += outputs_inside(w, d, tap).size();
    share_inside *= static_cast<double>(inside) / static_cast<double>(w.kernel[d] * w.output[d]);
  }
  return share_inside < 0.55;
}

void convolve_sparse_taps(const Context& context, const Convolution& c, const ResultMatrix& out,
                          const Operand& in, const PackedWeight& weight) {
  const Image image(context, c, in, {0, 0});
  const int64_t all_pixels = c.batch * product(c.window.output);
  const int64_t n = c.out_channels;
  const Scratch<float> sums(all_pixels * n);
  const Scratch<float> terms(all_pixels * n);
  const Scratch<int64_t> pixels(all_pixels);
  const Scratch<int64_t> offsets(all_pixels);
  std::fill_n(sums.data(), all_pixels * n, 0.0F);
  const PointwiseFunction add = kernels().float_pointwise(PointwiseOp::add);
  const Segment channels{0, c.in_channels};
  for (int64_t tap = 0; tap < product(c.window.kernel); ++tap) {
    const int64_t count = list_pixels(c, image, tap / c.window.kernel[1], tap % c.window.kernel[1],
                                      pixels.data(), offsets.data());
    PackedWeight rows_of_tap = weight;
    rows_of_tap.data += tap * c.in_channels * weight.layout.width;
    gemm(context,
         {.m = count, .n = n, .k = c.in_channels, .row_offsets = offsets.data(), .segments = {&channels, 1}},
         GemmOperands{{as_words(image.data), 0}, rows_of_tap, terms.data(), n});
    context.parallel_for(count, n, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        add({&sums[pixels[i] * n], {&sums[pixels[i] * n], &terms[i * n]}, n});
    });
  }
  context.parallel_for(all_pixels, 4 * n, [&](int64_t begin, int64_t end) {
    for (int64_t pixel = begin; pixel < end; ++pixel) store_pixel(out, pixel, &sums[pixel * n], nullptr, n);
  });
}

}  // namespace taper::detail::cpu
