// Depthwise convolution. Each task takes a band of rows and a panel of channels: it writes their input,
// padded, to a buffer that stays in cache, and filters that. The input may be a 1 x 1 convolution, computed
// on the spot, so the widest tensor of an inverted residual block never reaches memory.
#include "backends/cpu/kernels/convolution/convolution.h"
#include "base/machine.h"

namespace taper::detail::cpu {
namespace {

// One spatial dimension of a window.
struct Side {
  int64_t input = 1, kernel = 1, stride = 1, padding = 0, dilation = 1, output = 1, step = 0;

  // How many inputs that many results read.
  int64_t reach(int64_t results) const { return (results - 1) * stride + (kernel - 1) * dilation + 1; }
};

struct Layout {
  Layout(const Convolution& c, const Image& image, int64_t threads)
      : depth(panel_width(c.out_channels)), panels(ceil_div(c.out_channels, depth)) {
    const Window& w = c.window;
    Side* sides[] = {&z, &y, &x};
    for (int64_t dims = w.input.size(), d = 0; d < dims; ++d) {
      *sides[3 - dims + d] = {w.input[d],    w.kernel[d], w.stride[d],         w.padding[d],
                              w.dilation[d], w.output[d], image.strides[d + 1]};
    }
    pitch = checked_mul(x.input + 2 * x.padding, depth);
    const int64_t fitting = l2_cache_bytes() / 8 / int64_t{sizeof(float)} / pitch / z.kernel;
    // Each band repeats some of the last one's input, so it should be several kernels tall.
    const int64_t most = std::max((fitting - y.reach(1)) / y.stride + 1, 3 * y.kernel / y.stride + 1);
    bands = std::max(ceil_div(y.output, most),
                     std::min(y.output, ceil_div(threads, panels * c.batch * z.output)));
    if (bands > 1) bands = std::min(y.output, round_up(bands, threads));
    band_rows = ceil_div(y.output, bands);
    bands = ceil_div(y.output, band_rows);
    plane = checked_mul(y.reach(band_rows), pitch);
  }

  Side z, y, x;
  int64_t depth, panels, pitch, bands, band_rows, plane;
};

// One thread's buffers.
class Worker {
 public:
  Worker(const Layout& layout, const Expansion* expansion, bool has_rest)
      : l_(layout),
        expansion_(expansion),
        band_(checked_mul(l_.plane, l_.z.kernel)),
        compact_(l_.depth * std::max(expansion ? l_.y.reach(l_.band_rows) * l_.x.input : 0,
                                     has_rest ? l_.band_rows * l_.x.output : 0)),
        tap_rows_(l_.z.kernel * l_.y.kernel) {
    for (int64_t i = 0; i < l_.z.kernel * l_.y.kernel; ++i)
      tap_rows_[i] = i / l_.y.kernel * l_.plane + i % l_.y.kernel * l_.y.dilation * l_.pitch;
    const int64_t margin = l_.x.padding * l_.depth;
    for (int64_t row = 0; margin > 0 && row < l_.plane * l_.z.kernel; row += l_.pitch) {
      std::fill_n(band_.data() + row, margin, 0.0F);
      std::fill_n(band_.data() + row + l_.pitch - margin, margin, 0.0F);
    }
  }

  // The input of result rows [first, first + rows) of one layer of one image.
  void fill(const float* image, int64_t layer, int64_t first, int64_t rows, int64_t channel,
            int64_t channels) {
    const int64_t top = first * l_.y.stride - l_.y.padding;
    const int64_t height = l_.y.reach(rows);
    for (int64_t tap = 0; tap < l_.z.kernel; ++tap) {
      const int64_t z = layer * l_.z.stride - l_.z.padding + tap * l_.z.dilation;
      const int64_t begin = std::clamp<int64_t>(-top, 0, height);
      const int64_t end = z < 0 || z >= l_.z.input ? begin : std::clamp(l_.y.input - top, begin, height);
      float* plane = band_.data() + tap * l_.plane;
      std::fill(plane, plane + begin * l_.pitch, 0.0F);
      std::fill(plane + end * l_.pitch, plane + height * l_.pitch, 0.0F);
      if (begin == end) continue;
      float* to = plane + begin * l_.pitch + l_.x.padding * l_.depth;
      const float* from = image + z * l_.z.step + (top + begin) * l_.y.step;
      if (expansion_) expand(to, from, end - begin, channel, channels);
      for (int64_t i = 0; !expansion_ && i < end - begin; ++i)
        simd_.copy_rows(to + i * l_.pitch, l_.depth, from + i * l_.y.step + channel, l_.x.step, l_.x.input,
                        channels);
    }
  }

  void filter(float* out, int64_t ldo, const Epilogue& epilogue, const float* weight, int64_t rows,
              int64_t channels) {
    simd_.depthwise({rows, l_.x.output, channels, l_.depth, band_.data(), l_.y.stride * l_.pitch,
                     std::span(tap_rows_.data(), l_.z.kernel * l_.y.kernel), l_.x.kernel, l_.x.stride,
                     l_.x.dilation, weight, epilogue.rest ? compact_.data() : out,
                     epilogue.rest ? l_.depth : ldo, epilogue.tail});
    if (epilogue.rest) epilogue.finish(out, ldo, compact_.data(), l_.depth, rows * l_.x.output, channels);
  }

 private:
  // The panel's spare lanes are computed too, from weights and a bias of 0.
  void expand(float* to, const float* from, int64_t rows, int64_t channel, int64_t channels) {
    const Epilogue& epilogue = expansion_->epilogue;
    const Segment inputs{0, expansion_->in_channels};
    const float* weight = expansion_->weight + channel * inputs.length;
    alignas(64) std::array<float, 4 * kSplat> bias{};
    if (epilogue.tail.bias) std::copy_n(epilogue.tail.bias + channel, channels, bias.begin());
    const int64_t length = l_.x.input * l_.depth;
    Strip strip{.rows = 0,
                .columns = l_.depth,
                .a = from,
                .lda = l_.x.step,
                .segments = {&inputs, 1},
                .b = weight,
                .ldb = l_.depth,
                .c = compact_.data(),
                .ldc = l_.depth,
                .tail = epilogue.tail,
                .upcoming = std::span(weight + inputs.length * l_.depth, inputs.length * l_.depth)};
    strip.tail.bias = bias.data();
    // Short rows go through the product together, so that its tiles are full.
    const int64_t together = l_.y.step == l_.x.input * l_.x.step ? ceil_div(2048, length) : 1;
    for (int64_t row = 0; row < rows; row += together) {
      const int64_t count = std::min(together, rows - row);
      strip.rows = count * l_.x.input;
      strip.a = from + row * l_.y.step;
      float* out = to + row * l_.pitch;
      strip.c = count == 1 && !epilogue.rest ? out : compact_.data();
      simd_.multiply(strip);
      strip.upcoming = {};
      if (epilogue.rest)
        epilogue.finish(out, l_.pitch, compact_.data(), length, count, length);
      else if (strip.c != out)
        simd_.step(PointwiseOp::identity)(
            {out, {StridedOperand(compact_.data(), length)}, length, kUnit, count, l_.pitch});
    }
  }

  const Layout& l_;
  const Expansion* expansion_;
  const Kernels& simd_ = kernels();
  Scratch<float> band_, compact_;
  Scratch<int64_t> tap_rows_;
};

}  // namespace

void convolve_depthwise(const Context& context, const Convolution& c, const Pixels& out, const Operand& in,
                        const float* weight, const Expansion* expansion) {
  if (c.batch == 0) return;
  Convolution source = c;
  if (expansion) source.in_channels = expansion->in_channels;
  const Image image(context, source, in, Shape::filled(c.window.input.size(), 0));
  const Layout l(c, image, context.threads());
  const int64_t taps = product(c.window.kernel);
  const int64_t expanding = expansion ? expansion->in_channels * l.y.stride * l.x.stride / 4 : 0;
  const int64_t cost = l.band_rows * l.x.output * l.depth * (taps + expanding + 4) / 4;
  context.parallel_for(c.batch * l.z.output * l.bands * l.panels, cost, [&](int64_t begin, int64_t end) {
    Worker worker(l, expansion, out.epilogue.rest != nullptr);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t channel = task % l.panels * l.depth;
      const int64_t channels = std::min(l.depth, c.out_channels - channel);
      const int64_t first = task / l.panels % l.bands * l.band_rows;
      const int64_t rows = std::min(l.band_rows, l.y.output - first);
      const int64_t layer = task / l.panels / l.bands;
      const int64_t pixel = (layer * l.y.output + first) * l.x.output;
      worker.fill(image.data + layer / l.z.output * image.strides[0], layer % l.z.output, first, rows,
                  channel, channels);
      worker.filter(out.data + pixel * out.stride + channel, out.stride, out.epilogue.at(pixel, channel),
                    weight + channel * taps, rows, channels);
    }
  });
}

}  // namespace taper::detail::cpu
