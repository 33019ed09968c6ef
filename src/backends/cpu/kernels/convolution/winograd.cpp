// 3 x 3 convolution by Winograd's method: tiles of the image and the weights are transformed, multiplied
// as (m + 2)^2 independent matrices, and transformed back. F(4 x 4) takes a quarter of the multiplications,
// and four times the memory for weights.
#include <atomic>

#include "backends/cpu/kernels/convolution/convolution.h"
#include "backends/cpu/kernels/convolution/winograd_screen.h"
#include "base/machine.h"

namespace taper::detail::cpu {
namespace {

struct Tiling {
  Tiling(const Convolution& c, int64_t side)
      : side(side),
        points((side + 2) * (side + 2)),
        across(ceil_div(c.window.output[1], side)),
        per_image(across * ceil_div(c.window.output[0], side)),
        count(per_image * c.batch) {}

  TileCorner corner(int64_t tile) const {
    return {tile / per_image, tile % per_image / across * side, tile % across * side};
  }

  int64_t side, points, across, per_image, count;
};

// The results that need the plain method: for each tile, a mask as screen_tiles gives it. Threads that share
// a tile's channels may all add to its mask.
class Rejections {
 public:
  explicit Rejections(int64_t tiles) : masks_(tiles) { std::fill_n(masks_.data(), tiles, 0); }

  void add(int64_t tile, uint16_t mask) const {
    if (mask != 0) std::atomic_ref(masks_[tile]).fetch_or(mask, std::memory_order_relaxed);
  }

  std::vector<int64_t> pixels(const Tiling& t, const Shape& size) const {
    std::vector<int64_t> found;
    for (int64_t tile = 0; tile < t.count; ++tile) {
      if (masks_[tile] == 0) continue;
      const auto [n, top, left] = t.corner(tile);
      for (int64_t bit = 0; bit < t.side * t.side; ++bit) {
        const int64_t y = top + bit / t.side;
        const int64_t x = left + bit % t.side;
        if ((masks_[tile] >> bit & 1) != 0 && y < size[0] && x < size[1])
          found.push_back((n * size[0] + y) * size[1] + x);
      }
    }
    return found;
  }

 private:
  Scratch<uint16_t> masks_;
};

// One thread's buffers: a block of transformed tiles as [points, tiles, inputs], and their products with
// one panel as [tiles, points, width].
class Worker {
 public:
  Worker(const Convolution& c, const Tiling& tiling, const Rejections& rejections, int64_t block)
      : c_(c),
        t_(tiling),
        rejections_(rejections),
        width_(panel_width(c.out_channels)),
        depth_(round_up(c.in_channels, simd_.lanes)),
        stride_(round_up(block * depth_, 2 * kSplat) +
                kSplat),  // An odd number of lines, to spread over the cache.
        inputs_(t_.points * stride_),
        products_(block * (t_.points * width_ + kSplat)),
        zeros_(c.in_channels),
        patches_(block) {
    std::fill_n(zeros_.data(), c.in_channels, 0.0F);
  }

  // It comes just before the transform, which then finds the pixels in the cache.
  void screen(const Image& image, int64_t first, int64_t tiles) const {
    std::array<uint16_t, kMostScreenedTiles> masks;
    for (int64_t tile = first, count = 0; tile < first + tiles; tile += count) {
      count = std::min({first + tiles - tile, t_.across - tile % t_.across, kMostScreenedTiles});
      screen_tiles(c_, image, t_.side, t_.corner(tile), std::span(masks).first(count));
      for (int64_t i = 0; i < count; ++i) rejections_.add(tile + i, masks[i]);
    }
  }

  void transform(const Image& image, int64_t first, int64_t tiles) {
    // Copies, which no store can change.
    const int64_t n = t_.side + 2;
    const int64_t height = c_.window.input[0];
    const int64_t width = c_.window.input[1];
    const int64_t row_stride = image.strides[1];
    const int64_t pixel_stride = image.strides[2];
    std::array<const float*, 36> pixels;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const TileCorner corner = t_.corner(first + tile);
      patches_[tile] = patch(corner, 1);
      const float* data = image.data + corner.image * image.strides[0];
      const int64_t top = corner.y - c_.window.padding[0];
      const int64_t left = corner.x - c_.window.padding[1];
      if (top < 0 || top + n > height || left < 0 || left + n > width) pixels.fill(zeros_.data());
      const int64_t begin = std::max<int64_t>(left, 0);
      const int64_t end = std::min(left + n, width);
      for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + n, height); ++y) {
        for (int64_t x = begin; x < end; ++x)
          pixels[(y - top) * n + x - left] = data + y * row_stride + x * pixel_stride;
      }
      simd_.winograd_input({t_.side, c_.in_channels, pixels.data(), inputs_.data() + tile * depth_, stride_});
    }
  }

  void multiply(const Pixels& out, const float* weight, int64_t first, int64_t tiles, int64_t channel) {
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
    const Tail tail = out.epilogue.at(0, channel).tail;
    WinogradOutput results{.m = t_.side,
                           .channels = std::min(width_, c_.out_channels - channel),
                           .in = nullptr,
                           .stride = width_,
                           .rows = 0,
                           .columns = 0,
                           .width = c_.window.output[1],
                           .out = nullptr,
                           .ldo = out.stride,
                           .tail = tail};
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const Patch& p = patches_[tile];
      results.in = products_.data() + tile * ldp;
      results.rows = p.rows;
      results.columns = p.columns;
      results.out = out.data + p.pixel * out.stride + channel;
      if (tail.residual) results.tail.residual = tail.residual + p.pixel * tail.ldr;
      // The screen does not see the weights, which may be infinite or make a transform overflow.
      if (!simd_.winograd_output(results)) rejections_.add(first + tile, UINT16_MAX);
    }
  }

  // Tiles that lie side by side are finished together.
  void finish(const Pixels& out, int64_t first, int64_t tiles, int64_t channel, int64_t channels) const {
    for (int64_t tile = first, count = 0; tile < first + tiles; tile += count) {
      count = std::min(first + tiles - tile, t_.across - tile % t_.across);
      const Patch p = patch(t_.corner(tile), count);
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
  Patch patch(const TileCorner& corner, int64_t count) const {
    const auto [n, y, x] = corner;
    const Shape& size = c_.window.output;
    return {(n * size[0] + y) * size[1] + x, std::min(t_.side, size[0] - y),
            std::min(count * t_.side, size[1] - x)};
  }

  const Kernels& simd_ = kernels();
  const Convolution& c_;
  const Tiling& t_;
  const Rejections& rejections_;
  int64_t width_, depth_, stride_;
  Scratch<float> inputs_, products_, zeros_;
  Scratch<Patch> patches_;  // Of the tiles that were transformed last.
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
    if (cost < least) {
      least = cost;
      best = side;
    }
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
    const Scratch<float> half(3 * kStretch);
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
        for (int64_t x = 0; x < n; ++x, to += matrix) mix(to, half.data(), kStretch, rows[x]);
      }
    }
  });
}

std::vector<int64_t> convolve_winograd(const Context& context, const Convolution& c, const Pixels& out,
                                       const Image& image, const float* weight, int64_t side) {
  const Tiling t(c, side);
  if (t.count == 0) return {};
  const int64_t width = panel_width(c.out_channels);
  const int64_t panels = ceil_div(c.out_channels, width);
  // A block of tiles takes half of L2. But every block reads all the weights, so it has 24 tiles at least.
  const int64_t most = std::clamp<int64_t>(
      l2_cache_bytes() / 2 / (t.points * (c.in_channels + width) * int64_t{sizeof(float)}), 24, 48);
  int64_t blocks = std::max<int64_t>(1, (t.count + most / 2) / most);
  if (blocks > context.threads()) blocks = round_up(blocks, context.threads());
  const int64_t block = ceil_div(t.count, blocks);
  const Rejections rejections(t.count);
  const auto run = [&](int64_t unit, int64_t end) {
    Worker worker(c, t, rejections, block);
    while (unit < end) {
      const int64_t first = unit / panels * t.count / blocks;
      const int64_t tiles = (unit / panels + 1) * t.count / blocks - first;
      const int64_t begin = unit % panels * width;
      const int64_t count = std::min(panels - unit % panels, end - unit);
      const int64_t channels = std::min(count * width, c.out_channels - begin);
      unit += count;
      if (tiles == 0) continue;
      if (begin == 0) worker.screen(image, first, tiles);
      worker.transform(image, first, tiles);
      for (int64_t channel = begin; channel < begin + channels; channel += width)
        worker.multiply(out, weight, first, tiles, channel);
      if (out.epilogue.rest) worker.finish(out, first, tiles, begin, channels);
    }
  };
  context.parallel_for(blocks * panels, block * t.points * c.in_channels * width / 16, run, panels);
  return rejections.pixels(t, c.window.output);
}

}  // namespace taper::detail::cpu
