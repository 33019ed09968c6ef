// 3 x 3 convolution by Winograd's method: tiles of the image and the weights are transformed, multiplied
// as (m + 2)^2 independent matrices, and transformed back. F(4 x 4) takes a quarter of the multiplications,
// and four times the memory for weights.
#include <atomic>

#include "base/machine.h"
#include "cpu/convolution.h"

namespace taper::detail::cpu {
namespace {

struct Tiling {
  Tiling(const Convolution& c, int64_t side)
      : side(side),
        points((side + 2) * (side + 2)),
        across(ceil_div(c.window.output[1], side)),
        per_image(across * ceil_div(c.window.output[0], side)),
        count(per_image * c.batch) {}

  struct Corner {
    int64_t image, y, x;
  };
  Corner corner(int64_t tile) const {
    return {tile / per_image, tile % per_image / across * side, tile % across * side};
  }

  int64_t side, points, across, per_image, count;
};

// One thread's buffers: a block of transformed tiles as [points, tiles, inputs], and their products with
// one panel as [tiles, points, width].
class Worker {
 public:
  Worker(const Convolution& c, const Tiling& tiling, int64_t block)
      : c_(c),
        t_(tiling),
        width_(panel_width(c.out_channels)),
        depth_(round_up(c.in_channels, simd_.lanes)),
        stride_(round_up(block * depth_, 2 * kSplat) +
                kSplat),  // An odd number of lines, to spread over the cache.
        inputs_(t_.points * stride_),
        products_(block * (t_.points * width_ + kSplat)),
        zeros_(c.in_channels) {
    std::fill_n(zeros_.data(), c.in_channels, 0.0F);
  }

  void transform(const Image& image, int64_t first, int64_t tiles) {
    const Window& w = c_.window;
    std::array<const float*, 36> pixels;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const auto [n, top, left] = t_.corner(first + tile);
      const float** pixel = pixels.data();
      for (int64_t y = top - w.padding[0]; y < top - w.padding[0] + t_.side + 2; ++y) {
        for (int64_t x = left - w.padding[1]; x < left - w.padding[1] + t_.side + 2; ++x) {
          const bool inside = y >= 0 && y < w.input[0] && x >= 0 && x < w.input[1];
          *pixel++ = inside ? image.data + n * image.strides[0] + y * image.strides[1] + x * image.strides[2]
                            : zeros_.data();
        }
      }
      simd_.winograd_input({t_.side, c_.in_channels, pixels.data(), inputs_.data() + tile * depth_, stride_});
    }
  }

  bool multiply(const Pixels& out, const float* weight, int64_t first, int64_t tiles, int64_t channel) {
    const Segment inputs{0, c_.in_channels};
    const int64_t matrix = c_.in_channels * width_;
    const int64_t ldp = t_.points * width_ + kSplat;
    for (int64_t point = 0; point < t_.points; ++point) {
      const float* b = weight + (channel / width_ * t_.points + point) * matrix;
      simd_.multiply({.rows = tiles,
                      .columns = width_,
                      .a = inputs_.data() + point * stride_,
                      .lda = depth_,
                      .segments = {&inputs, 1},
                      .b = b,
                      .ldb = width_,
                      .c = products_.data() + point * width_,
                      .ldc = ldp,
                      .upcoming = std::span(b + matrix, matrix)});
    }
    bool finite = true;
    const Tail tail = out.epilogue.at(0, channel).tail;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const Patch p = patch(first + tile, 1);
      WinogradOutput results{t_.side,
                             std::min(width_, c_.out_channels - channel),
                             products_.data() + tile * ldp,
                             width_,
                             p.rows,
                             p.columns,
                             c_.window.output[1],
                             out.data + p.pixel * out.stride + channel,
                             out.stride,
                             tail};
      if (tail.residual) results.tail.residual += p.pixel * tail.ldr;
      finite = simd_.winograd_output(results) && finite;
    }
    return finite;
  }

  // Tiles that lie side by side are finished together.
  void finish(const Pixels& out, int64_t first, int64_t tiles, int64_t channel, int64_t channels) const {
    for (int64_t tile = first, count = 0; tile < first + tiles; tile += count) {
      count = std::min(first + tiles - tile, t_.across - tile % t_.across);
      const Patch p = patch(tile, count);
      for (int64_t y = 0, pixel = p.pixel; y < p.rows; ++y, pixel += c_.window.output[1]) {
        float* row = out.data + pixel * out.stride + channel;
        out.epilogue.at(pixel, channel).finish(row, out.stride, row, out.stride, p.columns, channels);
      }
    }
  }

 private:
  struct Patch {
    int64_t pixel, rows, columns;
  };
  Patch patch(int64_t tile, int64_t count) const {
    const auto [n, y, x] = t_.corner(tile);
    const Shape& size = c_.window.output;
    return {(n * size[0] + y) * size[1] + x, std::min(t_.side, size[0] - y),
            std::min(count * t_.side, size[1] - x)};
  }

  const Kernels& simd_ = kernels();
  const Convolution& c_;
  const Tiling& t_;
  int64_t width_, depth_, stride_;
  Scratch<float> inputs_, products_, zeros_;
};

// Row i weighs the three taps for point i: the powers of the point, over its gaps to the other points.
std::array<std::array<float, 3>, 6> weight_transform(int64_t side) {
  const std::array<double, 5> points =
      side == 2 ? std::array<double, 5>{0, 1, -1}
                : std::array<double, 5>{0, kWinogradNear, -kWinogradNear, kWinogradFar, -kWinogradFar};
  std::array<std::array<float, 3>, 6> rows{};
  for (int64_t i = 0; i <= side; ++i) {
    double factor = 1;
    for (int64_t j = 0; j <= side; ++j) factor /= j == i ? 1 : points[i] - points[j];
    for (float& entry : rows[i]) entry = static_cast<float>(std::exchange(factor, factor * points[i]));
  }
  rows[side + 1] = {0, 0, 1};
  return rows;
}

}  // namespace

int64_t winograd_side(const Convolution& c, bool varies) {
  const Window& w = c.window;
  if (w.kernel != Shape{3, 3} || w.stride != Shape{1, 1} || w.dilation != Shape{1, 1} || c.groups != 1)
    return 0;
  // In multiplications. Reading a weight from memory takes as long as about kRead of them, and moving a
  // value through a transform about kMove.
  constexpr double kRead = 16;
  constexpr double kMove = 24;
  const auto weights = static_cast<double>(c.in_channels) * static_cast<double>(c.out_channels);
  double least = 9 * weights * std::max(kRead, static_cast<double>(c.batch * product(w.output)));
  int64_t best = 0;
  for (const int64_t side : {2, 4}) {
    const Tiling t(c, side);
    const auto tiles = static_cast<double>(t.count);
    const double cost = static_cast<double>(t.points) *
                        (1.15 * weights * std::max(kRead, tiles) + (varies ? kMove * weights : 0) +
                         kMove * tiles * static_cast<double>(c.in_channels + c.out_channels));
    if (cost < least) least = cost, best = side;
  }
  return best;
}

void transform_weight(const Context& context, float* out, const float* packed, int64_t side, int64_t panels,
                      int64_t inputs, int64_t width) {
  const auto rows = weight_transform(side);
  const int64_t n = side + 2;
  const int64_t matrix = inputs * width;
  // A stretch of each tap at a time, which stays in L1.
  constexpr int64_t kStretch = 512;
  const int64_t stretches = ceil_div(matrix, kStretch);

  context.parallel_for(panels * stretches, n * n * kStretch, [&](int64_t begin, int64_t end) {
    const Scratch<float> half(4 * kStretch);
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t first = unit % stretches * kStretch;
      const int64_t count = std::min(kStretch, matrix - first);
      const auto mix = [&](float* __restrict to, const float* from, int64_t step,
                           const std::array<float, 3> by) {
        for (int64_t i = 0; i < count; ++i)
          to[i] = by[0] * from[i] + by[1] * from[step + i] + by[2] * from[2 * step + i];
      };
      const float* taps = packed + unit / stretches * 9 * matrix + first;
      float* to = out + unit / stretches * n * n * matrix + first;
      for (int64_t y = 0; y < n; ++y) {
        for (int64_t x = 0; x < 3; ++x) mix(&half[x * kStretch], taps + x * matrix, 3 * matrix, rows[y]);
        for (int64_t x = 0; x < n; ++x, to += matrix) {
          mix(&half[3 * kStretch], half.data(), kStretch, rows[x]);
          kernels().flush_subnormals(to, &half[3 * kStretch], count);
        }
      }
    }
  });
}

bool convolve_winograd(const Context& context, const Convolution& c, const Pixels& out, const Operand& in,
                       const float* weight, int64_t side) {
  const Tiling t(c, side);
  if (t.count == 0) return true;
  const Image image(context, c, in, {0, 0});
  const int64_t width = panel_width(c.out_channels);
  const int64_t panels = ceil_div(c.out_channels, width);
  // A block of tiles takes half of L2. But every block reads all the weights, so it has 24 tiles at least.
  const int64_t most = std::clamp<int64_t>(
      l2_cache_bytes() / 2 / (t.points * (c.in_channels + width) * int64_t{sizeof(float)}), 24, 48);
  int64_t blocks = std::max<int64_t>(1, (t.count + most / 2) / most);
  if (blocks > context.threads()) blocks = round_up(blocks, context.threads());
  const int64_t block = ceil_div(t.count, blocks);
  std::atomic<bool> finite = true;
  const auto run = [&](int64_t unit, int64_t end) {
    Worker worker(c, t, block);
    while (unit < end) {
      const int64_t first = unit / panels * t.count / blocks;
      const int64_t tiles = (unit / panels + 1) * t.count / blocks - first;
      const int64_t begin = unit % panels * width;
      const int64_t count = std::min(panels - unit % panels, end - unit);
      const int64_t channels = std::min(count * width, c.out_channels - begin);
      unit += count;
      if (tiles == 0) continue;
      worker.transform(image, first, tiles);
      for (int64_t channel = begin; channel < begin + channels; channel += width) {
        if (!worker.multiply(out, weight, first, tiles, channel)) finite = false;
      }
      if (out.epilogue.rest) worker.finish(out, first, tiles, begin, channels);
    }
  };
  context.parallel_for(blocks * panels, block * t.points * c.in_channels * width / 16, run, panels);
  return finite;
}

}  // namespace taper::detail::cpu
