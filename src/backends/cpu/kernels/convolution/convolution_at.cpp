// The plain convolution at chosen pixels. Their windows are gathered into the rows of a matrix, and the
// weight is read where it lies, so a few pixels do not pay for packing it.
#include <algorithm>

#include "backends/cpu/kernels/convolution/convolution.h"

namespace taper::detail::cpu {
namespace {

// The windows that are gathered at a time, which bounds the scratch memory.
constexpr int64_t kMaxWindows = 240;

// Writes the window of one output pixel as [taps, channels].
void gather_window(float* out, const Convolution& c, const Image& image, int64_t pixel) {
  const Window& w = c.window;
  const float* data = image.data + pixel / (w.output[0] * w.output[1]) * image.strides[0];
  const int64_t top = pixel / w.output[1] % w.output[0] - w.padding[0];
  const int64_t left = pixel % w.output[1] - w.padding[1];
  for (int64_t y = top; y < top + w.kernel[0]; ++y) {
    for (int64_t x = left; x < left + w.kernel[1]; ++x, out += c.in_channels) {
      if (y >= 0 && y < w.input[0] && x >= 0 && x < w.input[1])
        std::copy_n(data + y * image.strides[1] + x * image.strides[2], c.in_channels, out);
      else
        std::fill_n(out, c.in_channels, 0.0F);
    }
  }
}

}  // namespace

void store_pixel(const ResultMatrix& out, int64_t pixel, float* sums, const float* scales, int64_t channels) {
  const Epilogue epilogue = out.epilogue.at(pixel, 0);
  const TileEpilogue tile = epilogue.tile;
  // Separate loops have no branches inside, so the compiler vectorizes them.
  for (int64_t i = 0; scales && i < channels; ++i) sums[i] *= scales[i];
  for (int64_t i = 0; tile.bias && i < channels; ++i) sums[i] += tile.bias[i];
  for (int64_t i = 0; tile.residual && i < channels; ++i) sums[i] += tile.residual[i];
  for (int64_t i = 0; tile.clamp && i < channels; ++i)
    sums[i] = std::min(std::max(sums[i], tile.low), tile.high);  // In this order of arguments, a NaN stays.
  float* const results = out.data + pixel * out.stride;
  if (epilogue.program)
    epilogue.run_program(results, out.stride, sums, channels, 1, channels);
  else
    std::copy_n(sums, channels, results);
}

void convolve_at(const Context& context, const Convolution& c, const ResultMatrix& out, const Image& image,
                 const PlainFilters& filters, std::span<const int64_t> pixels) {
  const int64_t taps = product(c.window.kernel);
  const int64_t depth = taps * c.in_channels;
  const int64_t max_rows = std::min(kMaxWindows, std::ssize(pixels));
  const Scratch<float> windows(max_rows * depth);
  const Scratch<float> sums(max_rows * c.out_channels);
  for (int64_t first = 0; first < std::ssize(pixels); first += max_rows) {
    const int64_t rows = std::min(max_rows, std::ssize(pixels) - first);
    context.parallel_for(rows, depth, [&](int64_t begin, int64_t end) {
      const Scratch<float> by_taps(filters.has_taps_innermost ? depth : 0);
      for (int64_t row = begin; row < end; ++row) {
        float* const window = windows.data() + row * depth;
        gather_window(filters.has_taps_innermost ? by_taps.data() : window, c, image, pixels[first + row]);
        if (filters.has_taps_innermost)
          kernels().transpose(window, taps, by_taps.data(), c.in_channels, taps, c.in_channels);
      }
    });
    gemm(context, {rows, c.out_channels, depth},
         GemmOperands{{as_words(windows.data()), depth}, filters.matrix, sums.data(), c.out_channels});
    context.parallel_for(rows, 4 * c.out_channels, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        store_pixel(out, pixels[first + row], &sums[row * c.out_channels], filters.scales, c.out_channels);
    });
  }
}

}  // namespace taper::detail::cpu
