// Winograd's transforms mix all the pixels of a tile, so the rounding error of a result grows with pixels
// that lie outside its own window. Call the sum of the squares of a pixel's channels its energy. The error is
// then at most about
//
//   rounding * norm of the filter * sqrt(sum over the tile's pixels of gain * energy).
//
// The estimate is statistical. Its constants are fitted to the worst inputs found, whose terms all have one
// sign.
#include "backends/cpu/kernels/convolution/winograd_screen.h"

#include <algorithm>
#include <array>

namespace taper::detail::cpu {
namespace {

// Along one dimension, kGain[i][a] is the gain from pixel a to result i. With the output, weight and input
// transforms A, G and B, it is the sum over the points p of A[i][p]^2 * |G[p]|^2 * B[p][a]^2.
template <int kSide>
constexpr std::array<std::array<float, kSide + 2>, kSide> kGain{};
template <>
constexpr std::array<std::array<float, 4>, 2> kGain<2>{{{1, 1.5, 2.5, 0}, {0, 2.5, 1.5, 1}}};
template <>
constexpr std::array<std::array<float, 6>, 4> kGain<4>{{{1, 2.97F, 16.47F, 1.11F, 2.99F, 0},
                                                        {0, 1.31F, 2.97F, 1.43F, 1.11F, 0},
                                                        {0, 0.85F, 1.31F, 2.79F, 1.43F, 0},
                                                        {0, 1.87F, 0.85F, 13.09F, 2.79F, 1}}};

constexpr float kErrorBound = 1e-5F;
// Outside these energies, a sum of squares has lost its precision or is about to overflow.
constexpr float kMinEnergy = 1e-32F;
constexpr float kMaxEnergy = 1e32F;

// Returns the square of `rounding` for a sum over that many channels, whose errors add up at random.
float squared_rounding(float channels) { return 6.25e-16F * std::max(channels, 200.0F); }
// The same for channels of equal magnitude. Equal terms all round the same way, so their error grows faster.
float squared_rounding_of_equals(float channels) {
  return std::max(1e-16F * channels * channels, squared_rounding(channels));
}

// Measures the input pixels of a row of tiles, and judges their results from those measures.
template <int kSide>
class Screen {
 public:
  Screen(const Convolution& c, const Image& image, const TileCorner& corner, int64_t tiles)
      : c_(c),
        image_(image),
        data_(image.data + corner.image * image.strides[0]),
        top_(corner.y - c.window.padding[0]),
        left_(corner.x - c.window.padding[1]),
        tiles_(tiles),
        max_outliers_(std::min<int64_t>(c.in_channels, 32)) {
    for (int y = 0; y < kSide + 2; ++y) measure_row(y);
  }

  // Sets the bits of those among the first `count` results of row `y` that must be rejected.
  void mark_row(int y, int64_t count, std::span<uint16_t> masks) const {
    // First the sums and the maximum over the three rows of the window, for each column.
    Row energy;
    Row magnitude;
    Row peak;
    Row noise;
    for (int64_t x = 0; x < width(); ++x) {
      energy[x] = energy_[y][x] + energy_[y + 1][x] + energy_[y + 2][x];
      magnitude[x] = magnitude_[y][x] + magnitude_[y + 1][x] + magnitude_[y + 2][x];
      peak[x] = max_of(energy_[y][x], energy_[y + 1][x], energy_[y + 2][x]);
      noise[x] = 0;
      for (int a = 0; a < kSide + 2; ++a) noise[x] += kGain<kSide>[y][a] * noise_[a][x];
    }
    Row squared_error;  // In units of kErrorBound.
    for (int64_t first = 0; first < count; first += kSide) {
      std::array<float, kSide> sums{};
      for (int a = 0; a < kSide + 2; ++a) {
        for (int x = 0; x < kSide; ++x) sums[x] += kGain<kSide>[x][a] * noise[first + a];
      }
      std::ranges::copy(sums, &squared_error[first]);
    }
    // The magnitudes of n values sum to no more than sqrt(n) times their norm. So a window whose magnitudes
    // sum to more than that has more than n values that matter, and has_outliers() need not look at it.
    const auto min_spread = static_cast<float>(max_outliers_ + 2);
    std::array<int32_t, kWidth> doubts;
    int32_t any_doubt = 0;
    for (int64_t x = 0; x < count; ++x) {
      const float window = energy[x] + energy[x + 1] + energy[x + 2];
      const float spread = magnitude[x] + magnitude[x + 1] + magnitude[x + 2];
      // Every comparison is made, so that the loop has no branch. A NaN fails them.
      int32_t doubt = squared_error[x] <= window ? 0 : kUnsafe;
      doubt |= window >= kMinEnergy ? 0 : kUnsafe;
      doubt |= window <= kMaxEnergy ? 0 : kUnsafe;
      doubt |= max_of(peak[x], peak[x + 1], peak[x + 2]) <= 0.9999F * window ? 0 : kUnsafe;
      doubt |= spread * spread > min_spread * window ? 0 : kMayHaveOutliers;
      doubts[x] = doubt;
      any_doubt |= doubt;
    }
    for (int64_t x = 0; any_doubt != 0 && x < count; ++x) {
      if (doubts[x] == 0) continue;
      if ((doubts[x] & kUnsafe) != 0 || has_outliers(y, x, energy[x] + energy[x + 1] + energy[x + 2]))
        masks[x / kSide] |= 1U << (y * kSide + x % kSide);
    }
  }

  // The transforms of a tile of zeros are exact.
  bool is_all_zeros(int64_t tile) const {
    return std::ranges::all_of(magnitude_, [&](const Row& row) {
      return std::all_of(&row[tile * kSide], &row[tile * kSide + kSide + 2], [](float x) { return x == 0; });
    });
  }

 private:
  static constexpr int64_t kWidth = kMaxScreenedTiles * kSide + 4;
  // The reasons to doubt a result.
  static constexpr int32_t kUnsafe = 1;
  static constexpr int32_t kMayHaveOutliers = 2;
  using Row = std::array<float, kWidth>;

  static float max_of(float a, float b, float c) {
    const float first = a > b ? a : b;
    return first > c ? first : c;
  }

  int64_t width() const { return tiles_ * kSide + 2; }

  // Returns null for a pixel of the padding.
  const float* pixel(int64_t y, int64_t x) const {
    const Shape& size = c_.window.input;
    if (top_ + y < 0 || top_ + y >= size[0] || left_ + x < 0 || left_ + x >= size[1]) return nullptr;
    return data_ + (top_ + y) * image_.strides[1] + (left_ + x) * image_.strides[2];
  }

  void measure_row(int y) {
    std::fill_n(energy_[y].begin(), width(), 0.0F);
    std::fill_n(magnitude_[y].begin(), width(), 0.0F);
    const int64_t begin = std::max<int64_t>(-left_, 0);
    const int64_t end = std::min(width(), c_.window.input[1] - left_);
    const float* first = begin < end ? pixel(y, begin) : nullptr;
    if (first) {
      kernels().measure_rows(&energy_[y][begin], &magnitude_[y][begin], first, image_.strides[2], end - begin,
                             c_.in_channels);
    }
    const auto channels = static_cast<float>(c_.in_channels);
    const float of_equals = squared_rounding_of_equals(channels) / (kErrorBound * kErrorBound);
    const float of_others = squared_rounding(channels) / (kErrorBound * kErrorBound);
    for (int64_t x = 0; x < width(); ++x) {
      const bool are_equal = magnitude_[y][x] * magnitude_[y][x] > 0.999F * channels * energy_[y][x];
      noise_[y][x] = energy_[y][x] * (are_equal ? of_equals : of_others);
    }
  }

  // Whether no more than a few values of the window reach a thousandth of its norm.
  bool has_outliers(int64_t y, int64_t x, float energy) const {
    int64_t large = 0;
    for (int64_t tap = 0; tap < 9 && large <= max_outliers_; ++tap) {
      if (const float* values = pixel(y + tap / 3, x + tap % 3))
        large += std::count_if(values, values + c_.in_channels,
                               [&](float value) { return value * value > 1e-6F * energy; });
    }
    return large <= max_outliers_;
  }

  const Convolution& c_;
  const Image& image_;
  const float* data_;
  int64_t top_;
  int64_t left_;
  int64_t tiles_;
  int64_t max_outliers_;
  // These have a value for each input pixel.
  std::array<Row, kSide + 2> energy_;
  std::array<Row, kSide + 2> magnitude_;  // The sum of the magnitudes of the channels.
  std::array<Row, kSide + 2> noise_;      // energy * (rounding / kErrorBound)^2
};

template <int kSide>
void screen(const Convolution& c, const Image& image, const TileCorner& corner, std::span<uint16_t> masks) {
  const int64_t tiles = std::ssize(masks);
  const Screen<kSide> pixels(c, image, corner, tiles);
  std::ranges::fill(masks, 0);
  for (int y = 0; y < kSide && corner.y + y < c.window.output[0]; ++y)
    pixels.mark_row(y, std::min(tiles * kSide, c.window.output[1] - corner.x), masks);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    if (masks[tile] != 0 && pixels.is_all_zeros(tile)) masks[tile] = 0;
  }
}

}  // namespace

void screen_tiles(const Convolution& c, const Image& image, int64_t side, const TileCorner& corner,
                  std::span<uint16_t> masks) {
  if (side == 4)
    screen<4>(c, image, corner, masks);
  else
    screen<2>(c, image, corner, masks);
}

}  // namespace taper::detail::cpu
