// Kernels that hold a tile of results in registers: matrix products, depthwise taps and transposition.
#include "cpu/simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// A tile needs rows * vectors sums, one row of B and one broadcast: 29 of AVX-512's 32 registers, or
// 15 of 16 elsewhere. Either is more sums than FMA latency (4) times ports (2).
constexpr int kMaxRows = 6;
constexpr int kMaxVectors = kLanes == 16 ? 4 : 2;
constexpr int kUnroll = 4;
constexpr int64_t kLine = 64;

// Calls body(0) to body(kCount - 1) without a loop, so that arrays indexed by it stay in registers.
template <int kCount, class Body>
HWY_INLINE void unrolled(Body body) {
  if constexpr (kCount > 0) {
    unrolled<kCount - 1>(body);
    body(kCount - 1);
  }
}

struct Prefetcher {
  uintptr_t next;
  int64_t step;
};

template <int kRows, int kVectors>
HWY_FLATTEN HWY_NOINLINE void multiply_tile(const Strip& s, int64_t row, Prefetcher& prefetcher) {
  const int64_t last = s.columns - (kVectors - 1) * kLanes;
  const auto lanes = [&](int v) { return v == kVectors - 1 ? last : kLanes; };
  const int64_t ldb = s.ldb;
  const int64_t ldc = s.ldc;
  float* const c = s.c + row * ldc;
  V sum[kRows][kVectors];
  const auto each = [&](auto body) {
    unrolled<kRows>([&](int r) { unrolled<kVectors>([&](int v) { body(r, v); }); });
  };

  each([&](int r, int v) { sum[r][v] = splat(0); });
  const float* start[kRows];
  unrolled<kRows>(
      [&](int r) { start[r] = s.a + (s.row_offsets ? s.row_offsets[row + r] : (row + r) * s.lda); });
  const float* b = s.b;
  const auto step = [&](int64_t k) {
    V weights[kVectors];
    unrolled<kVectors>([&](int v) { weights[v] = load(b + v * kLanes); });
    b += ldb;
    unrolled<kRows>([&](int r) {
      const V value = splat(start[r][k]);
      unrolled<kVectors>([&](int v) { sum[r][v] = hn::MulAdd(value, weights[v], sum[r][v]); });
    });
  };
  // Half the lines that a turn of the loop reads: two tiles are enough to bring in a whole block.
  constexpr int kPrefetches = (kUnroll * kVectors * kLanes * 2 + kLine - 1) / kLine;
  uintptr_t ahead = prefetcher.next;
  const int64_t advance = std::min(kLine, (prefetcher.step + kPrefetches - 1) / kPrefetches);
  for (const Segment& segment : s.segments) {
    int64_t k = segment.offset;
    const int64_t end = k + segment.length;
    for (; k + kUnroll <= end; k += kUnroll) {
      unrolled<kUnroll>([&](int u) {
        step(k + u);
        for (int i = u; i < kPrefetches; i += kUnroll, ahead += advance) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
        }
      });
    }
    for (; k < end; ++k) step(k);
  }
  prefetcher.next = ahead;

  if (s.accumulate) {
    each([&](int r, int v) { sum[r][v] += load(c + r * ldc + v * kLanes, lanes(v)); });
  } else if (s.bias) {
    each([&](int r, int v) { sum[r][v] += load(s.bias + v * kLanes, lanes(v)); });
  }
  if (s.residual)
    each([&](int r, int v) { sum[r][v] += load(s.residual + (row + r) * ldc + v * kLanes, lanes(v)); });
  if (s.clamp) each([&](int r, int v) { sum[r][v] = clamp(sum[r][v], splat(s.low), splat(s.high)); });
  each([&](int r, int v) { store(sum[r][v], c + r * ldc + v * kLanes, lanes(v)); });
}

using TileFunction = void (*)(const Strip&, int64_t, Prefetcher&);

template <size_t... kIndex>
constexpr std::array<TileFunction, sizeof...(kIndex)> tile_table(std::index_sequence<kIndex...> /*unused*/) {
  return {multiply_tile<kIndex % kMaxRows + 1, kIndex / kMaxRows + 1>...};
}

void multiply(const Strip& s) {
  static constexpr auto kTiles = tile_table(std::make_index_sequence<size_t{kMaxRows} * kMaxVectors>());
  const TileFunction* by_rows = &kTiles[(s.columns - 1) / kLanes * kMaxRows];
  const int64_t tiles = (s.rows + kMaxRows - 1) / kMaxRows;
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(s.b), 0};
  if (!s.upcoming.empty()) {
    int64_t turns = 0;
    for (const Segment& segment : s.segments) turns += segment.length / kUnroll * tiles;
    prefetcher = {reinterpret_cast<uintptr_t>(s.upcoming.data()),
                  static_cast<int64_t>(s.upcoming.size_bytes()) / (turns + 1) + 1};
  }
  // Rows are shared out evenly, as a tile of one or two has too few sums to fill the pipeline.
  const int64_t rows = s.rows / tiles;
  const int64_t taller = s.rows % tiles;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    by_rows[rows - (tile < taller ? 0 : 1)](s, tile * rows + std::min(tile, taller), prefetcher);
  }
}

template <int kPixels>
HWY_INLINE void depthwise_tile(const DepthwisePixels& d, int64_t pixel) {
  const float* start[kPixels];
  unrolled<kPixels>([&](int p) { start[p] = d.in + d.pixel_offsets[pixel + p]; });
  const int64_t channels = d.channels;
  for_vectors(channels, [&](int64_t channel, int64_t n) {
    V sum[kPixels];
    unrolled<kPixels>([&](int p) { sum[p] = d.bias ? load(d.bias + channel, n) : splat(0); });
    const float* weight = d.weight + channel;
    for (const int64_t tap : d.tap_offsets) {
      const V w = load(weight, n);
      weight += channels;
      unrolled<kPixels>([&](int p) { sum[p] = hn::MulAdd(load(start[p] + tap + channel, n), w, sum[p]); });
    }
    unrolled<kPixels>([&](int p) { store(sum[p], d.out + (pixel + p) * channels + channel, n); });
  });
}

HWY_FLATTEN void depthwise(const DepthwisePixels& d) {
  constexpr int kPixels = 7;  // Leaves registers for every pointer, and divides the usual image sizes.
  if (d.pixels < kPixels) {
    for (int64_t pixel = 0; pixel < d.pixels; ++pixel) depthwise_tile<1>(d, pixel);
    return;
  }
  for (int64_t pixel = 0; pixel < d.pixels; pixel += kPixels)
    depthwise_tile<kPixels>(d, std::min(pixel, d.pixels - kPixels));
}

template <int kCount>
HWY_INLINE void dot_tile(float* out, const float* a, const float* b, int64_t ldb, int64_t length) {
  V sum[kCount];
  unrolled<kCount>([&](int j) { sum[j] = splat(0); });
  for_vectors(length, [&](int64_t k, int64_t n) {
    const V value = load(a + k, n);
    unrolled<kCount>([&](int j) { sum[j] = hn::MulAdd(value, load(b + j * ldb + k, n), sum[j]); });
  });
  unrolled<kCount>([&](int j) { out[j] = sum_of(sum[j]); });
}

HWY_FLATTEN void dots(float* out, int64_t count, const float* a, const float* b, int64_t ldb,
                      int64_t length) {
  int64_t j = 0;
  for (; j + 4 <= count; j += 4) dot_tile<4>(out + j, a, b + j * ldb, ldb, length);
  for (; j < count; ++j) dot_tile<1>(out + j, a, b + j * ldb, ldb, length);
}

HWY_INLINE void transpose_4x4(float* out, int64_t ldo, const float* in, int64_t ldi) {
  const hn::FixedTag<float, 4> d;
  const auto r0 = hn::LoadU(d, in);
  const auto r1 = hn::LoadU(d, in + ldi);
  const auto r2 = hn::LoadU(d, in + 2 * ldi);
  const auto r3 = hn::LoadU(d, in + 3 * ldi);
  const auto low02 = hn::InterleaveLower(d, r0, r2);
  const auto low13 = hn::InterleaveLower(d, r1, r3);
  const auto high02 = hn::InterleaveUpper(d, r0, r2);
  const auto high13 = hn::InterleaveUpper(d, r1, r3);
  hn::StoreU(hn::InterleaveLower(d, low02, low13), d, out);
  hn::StoreU(hn::InterleaveUpper(d, low02, low13), d, out + ldo);
  hn::StoreU(hn::InterleaveLower(d, high02, high13), d, out + 2 * ldo);
  hn::StoreU(hn::InterleaveUpper(d, high02, high13), d, out + 3 * ldo);
}

// In bands of 16 rows, so that each line of the output is filled while it is in L1.
void transpose(float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows, int64_t columns) {
  const int64_t tiled_rows = rows / 4 * 4;
  const int64_t tiled_columns = columns / 4 * 4;
  for (int64_t band = 0; band < tiled_rows; band += 16) {
    for (int64_t j = 0; j < tiled_columns; j += 4) {
      for (int64_t i = band; i < std::min(band + 16, tiled_rows); i += 4)
        transpose_4x4(out + j * ldo + i, ldo, in + i * ldi + j, ldi);
    }
  }
  for (int64_t i = tiled_columns == columns ? tiled_rows : 0; i < rows; ++i) {
    for (int64_t j = i < tiled_rows ? tiled_columns : 0; j < columns; ++j)
      std::memcpy(out + j * ldo + i, in + i * ldi + j, sizeof(float));
  }
}

}  // namespace

void add_tiles(Kernels& table) {
  table.max_panel_width = kMaxVectors * kLanes;
  table.multiply = multiply;
  table.depthwise = depthwise;
  table.dots = dots;
  table.transpose = transpose;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
