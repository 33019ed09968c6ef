// 3 x 3 convolution by Winograd's method. The image is cut into overlapping tiles of (side + 2)^2 pixels.
// Tiles and weights are transformed into as many "points", each point is an independent matmul over the
// channels, and the products are transformed back into side^2 results. With a side of 4, this takes a quarter
// of the plain method's multiplications, and four times the memory for weights.
#include <algorithm>
#include <array>
#include <atomic>

#include "backends/cpu/kernels/convolution/convolution.h"
#include "backends/cpu/kernels/convolution/winograd_screen.h"
#include "backends/cpu/kernels/matmul/matrix_units.h"
#include "base/machine.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kMaxTileSide = 6;  // In input pixels.

// The tiles that cover the output, numbered in row-major order through the whole batch.
struct TileGrid {
  TileGrid(const Convolution& c, int64_t side)
      : side(side),
        points((side + 2) * (side + 2)),
        per_row(ceil_div(c.window.output[1], side)),
        per_image(per_row * ceil_div(c.window.output[0], side)),
        count(per_image * c.batch) {}

  TileCorner corner(int64_t tile) const {
    return {tile / per_image, tile % per_image / per_row * side, tile % per_row * side};
  }
  // Returns how many tiles lie from this one to the end of its row.
  int64_t rest_of_row(int64_t tile) const { return per_row - tile % per_row; }

  int64_t side;
  int64_t points;
  int64_t per_row;
  int64_t per_image;
  int64_t count;
};

// The results that need the plain method: for each tile, a mask as screen_tiles() gives it. Threads that
// share the channels of a tile may all add to its mask.
class RejectedResults {
 public:
  explicit RejectedResults(int64_t tiles) : masks_(tiles) { std::fill_n(masks_.data(), tiles, 0); }

  void add(int64_t tile, uint16_t mask) const {
    if (mask != 0) std::atomic_ref(masks_[tile]).fetch_or(mask, std::memory_order_relaxed);
  }

  // Returns their indices among the pixels of outputs of that height and width.
  std::vector<int64_t> pixels(const TileGrid& grid, const Shape& size) const {
    std::vector<int64_t> found;
    for (int64_t tile = 0; tile < grid.count; ++tile) {
      if (masks_[tile] == 0) continue;
      const auto [image, top, left] = grid.corner(tile);
      for (int64_t bit = 0; bit < grid.side * grid.side; ++bit) {
        const int64_t y = top + bit / grid.side;
        const int64_t x = left + bit % grid.side;
        if ((masks_[tile] >> bit & 1) != 0 && y < size[0] && x < size[1])
          found.push_back((image * size[0] + y) * size[1] + x);
      }
    }
    return found;
  }

 private:
  Scratch<uint16_t> masks_;
};

// Consecutive tiles, which pass through the transforms and the matmuls together.
struct TileBlock {
  int64_t end() const { return first + count; }

  int64_t first;
  int64_t count;
};

// One thread's buffers: a block of transformed tiles as [points, tiles, inputs], and their products with one
// panel of the weight as [tiles, points, width]. The outer stride of each is an odd number of cache lines, or
// is at least not a power of two, so that the rows spread over the sets of the cache.
class WinogradWorker {
 public:
  WinogradWorker(const Convolution& c, const TileGrid& grid, const PackedWeight& weight,
                 const RejectedResults& rejected, int64_t max_tiles)
      : c_(c),
        grid_(grid),
        weight_(weight),
        rejected_(rejected),
        width_(weight.layout.width),
        padded_inputs_(round_up(c.in_channels, simd_.lanes)),
        point_stride_(round_up(max_tiles * padded_inputs_, 2 * kSplat) + kSplat),
        tile_stride_(grid.points * width_ + kSplat),
        inputs_(grid.points * point_stride_),
        products_(max_tiles * tile_stride_),
        zeros_(c.in_channels),
        areas_(max_tiles) {
    std::fill_n(zeros_.data(), c.in_channels, 0.0F);
  }

  // Rejects the results whose error could be too large. It should come just before transform_inputs(), which
  // then finds the pixels in the cache.
  void screen(const Image& image, TileBlock block) const {
    std::array<uint16_t, kMaxScreenedTiles> masks;
    int64_t tile = block.first;
    while (tile < block.end()) {
      const int64_t count = std::min({block.end() - tile, grid_.rest_of_row(tile), kMaxScreenedTiles});
      screen_tiles(c_, image, grid_.side, grid_.corner(tile), std::span(masks).first(count));
      for (int64_t i = 0; i < count; ++i) rejected_.add(tile + i, masks[i]);
      tile += count;
    }
  }

  void transform_inputs(const Image& image, TileBlock block) {
    // No store can alias these local copies.
    const int64_t n = grid_.side + 2;
    const int64_t height = c_.window.input[0];
    const int64_t width = c_.window.input[1];
    const int64_t row_stride = image.strides[1];
    const int64_t pixel_stride = image.strides[2];
    std::array<const float*, kMaxTileSide * kMaxTileSide> pixels;
    for (int64_t tile = 0; tile < block.count; ++tile) {
      const TileCorner corner = grid_.corner(block.first + tile);
      areas_[tile] = output_area(corner, 1);
      const float* data = image.data + corner.image * image.strides[0];
      const int64_t top = corner.y - c_.window.padding[0];
      const int64_t left = corner.x - c_.window.padding[1];
      const bool reaches_outside = top < 0 || top + n > height || left < 0 || left + n > width;
      if (reaches_outside) pixels.fill(zeros_.data());
      const int64_t begin = std::max<int64_t>(left, 0);
      const int64_t end = std::min(left + n, width);
      for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + n, height); ++y) {
        for (int64_t x = begin; x < end; ++x)
          pixels[(y - top) * n + x - left] = data + y * row_stride + x * pixel_stride;
      }
      simd_.winograd_input(
          {grid_.side, c_.in_channels, pixels.data(), inputs_.data() + tile * padded_inputs_, point_stride_});
    }
  }

  // Multiplies the transformed tiles by one panel of the weight, point by point.
  void multiply(TileBlock block, int64_t panel) {
    const Segment inputs{0, c_.in_channels};
    const int64_t matrix_size = c_.in_channels * width_;
    for (int64_t point = 0; point < grid_.points; ++point) {
      const Word* b = weight_.panel(panel) + point * matrix_size;
      kernel_.multiply({.rows = block.count,
                        .columns = width_,
                        .a = as_words(inputs_.data() + point * point_stride_),
                        .lda = padded_inputs_,
                        .segments = {&inputs, 1},
                        .b = b,
                        .ldb = width_,
                        .c = products_.data() + point * width_,
                        .ldc = tile_stride_,
                        .prefetch = std::span(b + matrix_size, matrix_size)});
    }
  }

  // Transforms the products back, applies the tile's part of the epilogue, and writes the panel's channels.
  void transform_outputs(const ResultMatrix& out, TileBlock block, int64_t panel) const {
    const int64_t channel = panel * width_;
    const TileEpilogue epilogue = out.epilogue.tile_at(0, channel);
    WinogradOutput results{.side = grid_.side,
                           .channels = std::min(width_, c_.out_channels - channel),
                           .in = nullptr,
                           .stride = width_,
                           .rows = 0,
                           .columns = 0,
                           .image_width = c_.window.output[1],
                           .out = nullptr,
                           .ldo = out.stride,
                           .epilogue = epilogue};
    for (int64_t tile = 0; tile < block.count; ++tile) {
      const OutputArea& area = areas_[tile];
      results.in = products_.data() + tile * tile_stride_;
      results.rows = area.rows;
      results.columns = area.columns;
      results.out = out.data + area.first_pixel * out.stride + channel;
      if (epilogue.residual)
        results.epilogue.residual = epilogue.residual + area.first_pixel * epilogue.residual_stride;
      // The screen does not see the weights, which may be infinite or may make a transform overflow.
      if (!simd_.winograd_output(results)) rejected_.add(block.first + tile, UINT16_MAX);
    }
  }

  // Runs the epilogue's program in place. Tiles that lie side by side make longer rows together.
  void run_epilogue_program(const ResultMatrix& out, TileBlock block, int64_t channel,
                            int64_t channels) const {
    int64_t tile = block.first;
    while (tile < block.end()) {
      const int64_t count = std::min(block.end() - tile, grid_.rest_of_row(tile));
      const OutputArea area = output_area(grid_.corner(tile), count);
      for (int64_t y = 0; y < area.rows; ++y) {
        const int64_t pixel = area.first_pixel + y * c_.window.output[1];
        float* const row = out.data + pixel * out.stride + channel;
        out.epilogue.at(pixel, channel).run_program(row, out.stride, row, out.stride, area.columns, channels);
      }
      tile += count;
    }
  }

 private:
  // A rectangle of output pixels.
  struct OutputArea {
    int64_t first_pixel;
    int64_t rows;
    int64_t columns;
  };

  // Returns the part of the output that `tiles` tiles cover, side by side from `corner` on.
  OutputArea output_area(const TileCorner& corner, int64_t tiles) const {
    const Shape& size = c_.window.output;
    return {(corner.image * size[0] + corner.y) * size[1] + corner.x,
            std::min(grid_.side, size[0] - corner.y), std::min(tiles * grid_.side, size[1] - corner.x)};
  }

  const Kernels& simd_ = kernels();
  const MicroKernel& kernel_ = *simd_.default_micro_kernel(NumberFormat::float32);
  const Convolution& c_;
  const TileGrid& grid_;
  const PackedWeight& weight_;
  const RejectedResults& rejected_;
  int64_t width_;          // The width of a panel of the weight.
  int64_t padded_inputs_;  // The input channels, rounded up to whole vectors.
  int64_t point_stride_;   // In `inputs_`.
  int64_t tile_stride_;    // In `products_`.
  Scratch<float> inputs_;
  Scratch<float> products_;
  Scratch<float> zeros_;       // A pixel of padding.
  Scratch<OutputArea> areas_;  // Those of the tiles that were transformed last.
};

// Returns the matrix that transforms one dimension of the weight. Row i weighs the three taps for point i: it
// holds the powers of that point, divided by the product of its distances to the other points.
std::array<std::array<float, 3>, kMaxTileSide> weight_transform(int64_t side) {
  const std::array<double, 5> points =
      side == 2 ? std::array<double, 5>{0, 1, -1}
                : std::array<double, 5>{0, kWinogradNear, -kWinogradNear, kWinogradFar, -kWinogradFar};
  std::array<std::array<float, 3>, kMaxTileSide> rows{};
  for (int64_t i = 0; i <= side; ++i) {
    double factor = 1;
    for (int64_t j = 0; j <= side; ++j) {
      if (j != i) factor /= points[i] - points[j];
    }
    for (float& entry : rows[i]) {
      entry = static_cast<float>(factor);
      factor *= points[i];
    }
  }
  rows[side + 1] = {0, 0, 1};  // The point at infinity.
  return rows;
}

// Returns into how many blocks the tiles are cut.
int64_t count_blocks(const Convolution& c, const TileGrid& grid, int64_t width, int64_t threads) {
  // A block takes half of L2. But every block reads all the weights, so it should have 24 tiles at least.
  const int64_t tile_bytes = grid.points * (c.in_channels + width) * int64_t{sizeof(float)};
  const int64_t block_tiles = std::clamp<int64_t>(l2_cache_bytes() / 2 / tile_bytes, 24, 48);
  const int64_t blocks = std::max<int64_t>(1, (grid.count + block_tiles / 2) / block_tiles);
  if (blocks > threads) return round_up(blocks, threads);
  // Threads that share a block each transform its input, so the blocks shrink before many do. A block keeps
  // enough tiles to fill the matmul's tile.
  constexpr int64_t kMinTiles = 6;
  const int64_t panels = ceil_div(c.out_channels, width);
  int64_t sharers = std::min(panels, threads / blocks);
  while (threads % sharers != 0 || panels % sharers != 0) --sharers;
  return std::max(blocks, std::min(threads / sharers, grid.count / kMinTiles));
}

}  // namespace

int64_t winograd_side(const Convolution& c, bool varies, bool may_round) {
  const Window& w = c.window;
  if (w.kernel != Shape{3, 3} || w.stride != Shape{1, 1} || w.dilation != Shape{1, 1} || c.groups != 1)
    return 0;
  // The costs count multiplications. These two are the costs of reading a weight from memory, and of moving a
  // value through a transform.
  constexpr double kReadCost = 26;
  constexpr double kTransformCost = 24;
  // Winograd's matmuls are smaller than the plain one, and so run slower.
  constexpr double kSmallMatmulCost = 1.15;
  const auto weights = static_cast<double>(c.in_channels) * static_cast<double>(c.out_channels);
  const auto channels = static_cast<double>(c.in_channels + c.out_channels);
  const bool pairs =
      kernels().paired_micro_kernel() && repays_balancing_rows(9 * c.in_channels, c.out_channels);
  const auto pixels = static_cast<double>(c.batch * product(w.output));
  double best_cost = 9 * weights * std::max(kReadCost, pixels * (pairs ? 0.85 : 1));
  if (const MicroKernel* rounding = may_round ? fastest_micro_kernel(NumberFormat::bfloat16) : nullptr)
    best_cost = 9 * weights * std::max(kReadCost / 2, pixels / rounding->speed);
  int64_t best_side = 0;
  for (const int64_t side : {2, 4}) {
    const TileGrid grid(c, side);
    const auto tiles = static_cast<double>(grid.count);
    const double matmul_cost = weights * std::max(kReadCost, kSmallMatmulCost * tiles);
    const double weight_cost = varies ? kTransformCost * weights : 0;
    const double tile_cost = kTransformCost * tiles * channels;
    const double cost = static_cast<double>(grid.points) * (matmul_cost + weight_cost + tile_cost);
    if (cost < best_cost) {
      best_cost = cost;
      best_side = side;
    }
  }
  return best_side;
}

void transform_weight(const Context& context, float* out, const PackedWeight& weight, int64_t outputs,
                      int64_t side) {
  const auto transform = weight_transform(side);
  const int64_t n = side + 2;
  const int64_t panels = ceil_div(outputs, weight.layout.width);
  const int64_t tap_size = weight.panel_words() / 9;
  // The transform is the same for each element of a tap. It takes a chunk of each tap at a time, which stays
  // in L1.
  constexpr int64_t kChunk = 512;
  const int64_t chunks = ceil_div(tap_size, kChunk);

  context.parallel_for(panels * chunks, n * n * kChunk, [&](int64_t begin, int64_t end) {
    const Scratch<float> row(3 * kChunk);  // Three taps that are transformed along y, but not yet along x.
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t panel = unit / chunks;
      const int64_t first = unit % chunks * kChunk;
      const int64_t count = std::min(kChunk, tap_size - first);
      const auto mix_three = [&](float* __restrict to, const float* from, int64_t step,
                                 const std::array<float, 3> factors) {
        for (int64_t i = 0; i < count; ++i)
          to[i] = factors[0] * from[i] + factors[1] * from[step + i] + factors[2] * from[2 * step + i];
      };
      const float* taps = reinterpret_cast<const float*>(weight.panel(panel)) + first;
      float* to = out + panel * n * n * tap_size + first;
      for (int64_t y = 0; y < n; ++y) {
        for (int64_t x = 0; x < 3; ++x)
          mix_three(&row[x * kChunk], taps + x * tap_size, 3 * tap_size, transform[y]);
        for (int64_t x = 0; x < n; ++x, to += tap_size) mix_three(to, row.data(), kChunk, transform[x]);
      }
    }
  });
}

std::vector<int64_t> convolve_winograd(const Context& context, const Convolution& c, const ResultMatrix& out,
                                       const Image& image, const PackedWeight& weight, int64_t side) {
  const TileGrid grid(c, side);
  if (grid.count == 0) return {};
  const int64_t width = weight.layout.width;
  const int64_t panels = ceil_div(c.out_channels, width);
  const int64_t blocks = count_blocks(c, grid, width, context.threads());
  const int64_t max_tiles = ceil_div(grid.count, blocks);
  const RejectedResults rejected(grid.count);
  // The unit of work is one panel of one block. A thread transforms a block's input once for all its panels.
  context.share(blocks * panels, max_tiles * grid.points * c.in_channels * width / 16,
                [&](NextRange next_range) {
                  WinogradWorker worker(c, grid, weight, rejected, max_tiles);
                  int64_t transformed = -1;
                  for_each_item(next_range, [&](int64_t unit) {
                    const int64_t index = unit / panels;
                    const int64_t panel = unit % panels;
                    const int64_t first_tile = index * grid.count / blocks;
                    const TileBlock block{first_tile, (index + 1) * grid.count / blocks - first_tile};
                    if (block.count == 0) return;
                    if (panel == 0) worker.screen(image, block);
                    if (std::exchange(transformed, index) != index) worker.transform_inputs(image, block);
                    worker.multiply(block, panel);
                    worker.transform_outputs(out, block, panel);
                    if (out.epilogue.program)
                      worker.run_epilogue_program(out, block, panel * width,
                                                  std::min(width, c.out_channels - panel * width));
                  });
                });
  return rejected.pixels(grid, c.window.output);
}

}  // namespace taper::detail::cpu
