// Depthwise convolution. Each task takes a band of output rows and a panel of channels. It writes their
// input, padded, to a buffer that stays in cache, and filters that buffer. The input may be the result of a 1
// x 1 convolution, computed on the spot, so that the widest tensor of an inverted residual block never
// reaches memory.
#include <algorithm>
#include <array>

#include "backends/cpu/kernels/convolution/convolution.h"
#include "base/machine.h"

namespace taper::detail::cpu {
namespace {

// One spatial dimension of the window. The defaults stand for a dimension that the image does not have.
struct Dimension {
  // Returns how many inputs that many neighbouring outputs read.
  int64_t inputs_for(int64_t outputs) const { return (outputs - 1) * stride + (kernel - 1) * dilation + 1; }

  int64_t input = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t output = 1;
  int64_t image_stride = 0;
};

// How the work is cut into bands, and how a band's input lies in its buffer. The buffer has a plane for each
// tap along z, and each plane is [input rows, padded pixels, panel width].
struct BandLayout {
  BandLayout(const Convolution& c, const Image& image, int64_t width, int64_t threads)
      : panel_width(width), panels(ceil_div(c.out_channels, width)) {
    const Window& w = c.window;
    const std::array dimensions{&z, &y, &x};
    const int64_t rank = w.input.size();
    for (int64_t d = 0; d < rank; ++d) {
      *dimensions[3 - rank + d] = {w.input[d],    w.kernel[d], w.stride[d],         w.padding[d],
                                   w.dilation[d], w.output[d], image.strides[d + 1]};
    }
    row_size = checked_mul(x.input + 2 * x.padding, panel_width);
    // The buffer should take an eighth of L2. But each band repeats some input rows of the one before, so it
    // should also be several kernels tall.
    const int64_t fitting_inputs = l2_cache_bytes() / 8 / int64_t{sizeof(float)} / row_size / z.kernel;
    const int64_t fitting_rows = (fitting_inputs - y.inputs_for(1)) / y.stride + 1;
    const int64_t max_rows = std::max(fitting_rows, 3 * y.kernel / y.stride + 1);
    const int64_t bands_for_threads = std::min(y.output, ceil_div(threads, panels * c.batch * z.output));
    bands = std::max(ceil_div(y.output, max_rows), bands_for_threads);
    if (bands > 1) bands = std::min(y.output, round_up(bands, threads));
    band_rows = ceil_div(y.output, bands);
    bands = ceil_div(y.output, band_rows);
    plane_size = checked_mul(y.inputs_for(band_rows), row_size);
  }

  Dimension z;
  Dimension y;
  Dimension x;
  int64_t panel_width;
  int64_t panels;
  int64_t bands;
  int64_t band_rows;  // The output rows in a band.
  int64_t row_size;   // The floats in a row of the buffer.
  int64_t plane_size;
};

// Some output rows, at one z, for the channels of one panel.
struct Band {
  int64_t z;
  int64_t first_row;
  int64_t rows;
  int64_t first_channel;
  int64_t channels;
};

// One thread's buffers.
class BandWorker {
 public:
  BandWorker(const BandLayout& layout, const Expansion* expansion, bool has_program)
      : l_(layout),
        expansion_(expansion),
        input_(checked_mul(l_.plane_size, l_.z.kernel)),
        sums_(l_.panel_width * std::max(expansion ? l_.y.inputs_for(l_.band_rows) * l_.x.input : 0,
                                        has_program ? l_.band_rows * l_.x.output : 0)),
        tap_rows_(l_.z.kernel * l_.y.kernel) {
    for (int64_t i = 0; i < l_.z.kernel * l_.y.kernel; ++i)
      tap_rows_[i] = i / l_.y.kernel * l_.plane_size + i % l_.y.kernel * l_.y.dilation * l_.row_size;
    // The padding on the left and the right is the same for every band.
    const int64_t margin = l_.x.padding * l_.panel_width;
    if (margin == 0) return;
    for (int64_t row = 0; row < l_.plane_size * l_.z.kernel; row += l_.row_size) {
      std::fill_n(input_.data() + row, margin, 0.0F);
      std::fill_n(input_.data() + row + l_.row_size - margin, margin, 0.0F);
    }
  }

  // Fills the buffer with the band's input, from one image of the batch.
  void load_input(const float* image, const Band& band) {
    const int64_t top = band.first_row * l_.y.stride - l_.y.padding;
    const int64_t height = l_.y.inputs_for(band.rows);
    for (int64_t tap = 0; tap < l_.z.kernel; ++tap) {
      const int64_t z = band.z * l_.z.stride - l_.z.padding + tap * l_.z.dilation;
      // Rows [begin, end) of the plane lie inside the image, and the others are padding.
      const int64_t begin = std::clamp<int64_t>(-top, 0, height);
      const int64_t end = z < 0 || z >= l_.z.input ? begin : std::clamp(l_.y.input - top, begin, height);
      float* const plane = input_.data() + tap * l_.plane_size;
      std::fill(plane, plane + begin * l_.row_size, 0.0F);
      std::fill(plane + end * l_.row_size, plane + height * l_.row_size, 0.0F);
      if (begin == end) continue;
      float* const to = plane + begin * l_.row_size + l_.x.padding * l_.panel_width;
      const float* const from = image + z * l_.z.image_stride + (top + begin) * l_.y.image_stride;
      if (expansion_)
        expand_rows(to, from, end - begin, band);
      else
        copy_rows(to, from, end - begin, band);
    }
  }

  // Filters the buffer. `out` and `epilogue` start at the band's first pixel and channel.
  void filter(float* out, int64_t ldo, const Epilogue& epilogue, const Word* weight, const Band& band) {
    simd_.depthwise({.rows = band.rows,
                     .width = l_.x.output,
                     .channels = band.channels,
                     .pixel_stride = l_.panel_width,
                     .in = input_.data(),
                     .row_step = l_.y.stride * l_.row_size,
                     .tap_rows = std::span(tap_rows_.data(), l_.z.kernel * l_.y.kernel),
                     .taps = l_.x.kernel,
                     .stride = l_.x.stride,
                     .dilation = l_.x.dilation,
                     .weight = reinterpret_cast<const float*>(weight),
                     .out = epilogue.program ? sums_.data() : out,
                     .ldo = epilogue.program ? l_.panel_width : ldo,
                     .epilogue = epilogue.tile});
    if (epilogue.program)
      epilogue.run_program(out, ldo, sums_.data(), l_.panel_width, band.rows * l_.x.output, band.channels);
  }

 private:
  void copy_rows(float* to, const float* from, int64_t rows, const Band& band) const {
    for (int64_t row = 0; row < rows; ++row) {
      simd_.copy_rows(to + row * l_.row_size, l_.panel_width,
                      from + row * l_.y.image_stride + band.first_channel, l_.x.image_stride, l_.x.input,
                      band.channels);
    }
  }

  // Computes rows of the 1 x 1 convolution. The panel's spare columns are computed too, from weights and a
  // bias of 0.
  void expand_rows(float* to, const float* from, int64_t rows, const Band& band) {
    const Epilogue& epilogue = expansion_->epilogue;
    const PackedWeight& weight = expansion_->weight;
    const int64_t panel = band.first_channel / l_.panel_width;
    const Scratch<float> bias(l_.panel_width);
    std::fill_n(bias.data(), l_.panel_width, 0.0F);
    if (epilogue.tile.bias) std::copy_n(epilogue.tile.bias + band.first_channel, band.channels, bias.data());
    const Segment inputs{0, weight.depth};
    Strip strip{.rows = 0,
                .columns = l_.panel_width,
                .a = nullptr,
                .lda = l_.x.image_stride,
                .segments = {&inputs, 1},
                .b = weight.panel(panel),
                .ldb = l_.panel_width,
                .c = nullptr,
                .ldc = l_.panel_width,
                .epilogue = epilogue.tile,
                .prefetch = std::span(weight.panel(panel + 1), weight.panel_words())};
    strip.epilogue.bias = bias.data();

    // Short rows go through the matmul together, so that its tiles are full.
    constexpr int64_t kMinFloatsAtOnce = 2048;
    const int64_t length = l_.x.input * l_.panel_width;
    const bool rows_are_contiguous = l_.y.image_stride == l_.x.input * l_.x.image_stride;
    const int64_t rows_at_once = rows_are_contiguous ? ceil_div(kMinFloatsAtOnce, length) : 1;
    for (int64_t row = 0; row < rows; row += rows_at_once) {
      const int64_t count = std::min(rows_at_once, rows - row);
      float* const out = to + row * l_.row_size;
      // Several rows cannot be written in place, as the padding lies between them.
      const bool writes_in_place = count == 1 && !epilogue.program;
      strip.rows = count * l_.x.input;
      strip.a = as_words(from + row * l_.y.image_stride);
      strip.c = writes_in_place ? out : sums_.data();
      kernel_.multiply(strip);
      strip.prefetch = {};
      if (epilogue.program) {
        epilogue.run_program(out, l_.row_size, sums_.data(), length, count, length);
      } else if (!writes_in_place) {
        simd_.float_pointwise(PointwiseOp::identity)(
            {out, {StridedOperand(sums_.data(), length)}, length, kUnit, count, l_.row_size});
      }
    }
  }

  const Kernels& simd_ = kernels();
  const MicroKernel& kernel_ = *simd_.default_micro_kernel(NumberFormat::float32);
  const BandLayout& l_;
  const Expansion* expansion_;
  Scratch<float> input_;
  Scratch<float> sums_;  // The results of either convolution, where they cannot go straight to their place.
  Scratch<int64_t> tap_rows_;
};

}  // namespace

void convolve_depthwise(const Context& context, const Convolution& c, const ResultMatrix& out,
                        const Operand& in, const PackedWeight& weight, const Expansion* expansion) {
  if (c.batch == 0) return;
  Convolution source = c;
  if (expansion) source.in_channels = expansion->weight.depth;
  const Image image(context, source, in, Shape::filled(c.window.input.size(), 0));
  const BandLayout l(c, image, weight.layout.width, context.threads());
  const int64_t taps = product(c.window.kernel);
  const int64_t expansion_cost = expansion ? source.in_channels * l.y.stride * l.x.stride / 4 : 0;
  const int64_t cost = l.band_rows * l.x.output * l.panel_width * (taps + expansion_cost + 4) / 4;
  // The tasks are ordered by image, z, band and panel.
  context.parallel_for(c.batch * l.z.output * l.bands * l.panels, cost, [&](int64_t begin, int64_t end) {
    BandWorker worker(l, expansion, out.epilogue.program != nullptr);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t panel = task % l.panels;
      const int64_t first_channel = panel * l.panel_width;
      const int64_t first_row = task / l.panels % l.bands * l.band_rows;
      const int64_t slice = task / l.panels / l.bands;  // It counts the z of all images.
      const Band band{.z = slice % l.z.output,
                      .first_row = first_row,
                      .rows = std::min(l.band_rows, l.y.output - first_row),
                      .first_channel = first_channel,
                      .channels = std::min(l.panel_width, c.out_channels - first_channel)};
      const int64_t pixel = (slice * l.y.output + first_row) * l.x.output;
      worker.load_input(image.data + slice / l.z.output * image.strides[0], band);
      worker.filter(out.data + pixel * out.stride + first_channel, out.stride,
                    out.epilogue.at(pixel, first_channel), weight.panel(panel), band);
    }
  });
}

}  // namespace taper::detail::cpu
