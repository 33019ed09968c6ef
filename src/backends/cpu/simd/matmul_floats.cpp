// The default micro-kernels for float32 and bfloat16, and the dot products that serve a matmul with very few
// rows.
#include "backends/cpu/simd/dot_products.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// One or two rows have too few sums to fill the pipeline, and one stream of weights does not keep the memory
// busy. So they take several panels side by side.
constexpr int kPanelsForOneRow = 4;
constexpr int kPanelsForTwoRows = 2;

// Vectors past kTileVectors belong to the following panels. kIsFull says that the last vector has no spare
// lanes.
template <NumberFormat kFormat, int kRows, int kVectors, bool kIsFull>
HWY_FLATTEN HWY_NOINLINE void multiply_tile(const Strip& strip, int64_t first_row, Prefetcher& prefetcher) {
  const int64_t last_lanes = kIsFull ? kLanes : strip.columns - (kVectors - 1) * kLanes;
  const int64_t ldb = strip.ldb;
  const int64_t panel_stride = strip.panel_stride;
  V sums[kRows][kVectors];
  clear_tile(sums);
  const float* a[kRows];
  unrolled<kRows>([&](auto r) { a[r] = as_floats(strip.row_of_a(first_row + r)); });
  prefetch_results<kRows, kVectors>(strip, first_row);

  const float* b = as_floats(strip.b);
  for_depth<kVectors>(strip, prefetcher, [&](int64_t k) {
    V weights[kVectors];
    unrolled<kVectors>(
        [&](auto v) { weights[v] = load(b + v / kTileVectors * panel_stride + v % kTileVectors * kLanes); });
    b += ldb;
    unrolled<kRows>([&](auto r) {
      const V value = splat(a[r][k]);
      unrolled<kVectors>([&](auto v) { accumulate_words<kFormat>(sums[r][v], value, weights[v]); });
    });
  });
  if (strip.partial) add_to_tile(sums, strip.partial + first_row * strip.ldp, strip.ldp, last_lanes);
  if (kFormat != NumberFormat::float32 && strip.column_scales && !strip.raw_sums) {
    TAPER_UNROLLED_FOR (v, kVectors) {
      const V scale = load(strip.column_scales + v * kLanes, v + 1 < kVectors ? kLanes : last_lanes);
      TAPER_UNROLLED_FOR (r, kRows) sums[r][v] *= scale;
    }
  }
  store_results(strip, first_row, sums, last_lanes);
}

using TileFunction = void (*)(const Strip&, int64_t, Prefetcher&);
using TilesByRows = std::array<TileFunction, kTileRows>;

// Entry i is the tile of i + 1 rows.
template <NumberFormat kFormat, int kVectors, bool kIsFull, int... kIndex>
constexpr TilesByRows tiles_by_rows(std::integer_sequence<int, kIndex...> /*unused*/) {
  return {multiply_tile<kFormat, kIndex + 1, kVectors, kIsFull>...};
}

// Entry i holds the tiles of i + 1 vectors, the last of which may have spare lanes.
template <NumberFormat kFormat, int... kIndex>
constexpr std::array<TilesByRows, kTileVectors> tiles_by_vectors(
    std::integer_sequence<int, kIndex...> /*unused*/) {
  return {tiles_by_rows<kFormat, kIndex + 1, false>(std::make_integer_sequence<int, kTileRows>())...};
}

template <NumberFormat kFormat>
void multiply_floats(const Strip& strip) {
  if (strip.columns > kTileColumns) {
    Prefetcher unused{};
    if (strip.rows == 1)
      return multiply_tile<kFormat, 1, kPanelsForOneRow * kTileVectors, true>(strip, 0, unused);
    return multiply_tile<kFormat, 2, kPanelsForTwoRows * kTileVectors, true>(strip, 0, unused);
  }
  static constexpr auto kFullTiles =
      tiles_by_rows<kFormat, kTileVectors, true>(std::make_integer_sequence<int, kTileRows>());
  static constexpr auto kPartialTiles =
      tiles_by_vectors<kFormat>(std::make_integer_sequence<int, kTileVectors>());
  const TilesByRows& tiles =
      strip.columns == kTileColumns ? kFullTiles : kPartialTiles[(strip.columns - 1) / kLanes];
  for_tiles<kTileRows>(strip, [&](int64_t first_row, int64_t rows, Prefetcher& prefetcher) {
    tiles[rows - 1](strip, first_row, prefetcher);
  });
}

template <int kCount>
HWY_INLINE void dot_products_at_once(float* out, const float* a, const float* b, int64_t ldb,
                                     int64_t length) {
  V sums[kCount];
  unrolled<kCount>([&](auto j) { sums[j] = splat(0); });
  for_vectors(length, [&](int64_t k, int64_t lanes) {
    const V value = load(a + k, lanes);
    unrolled<kCount>([&](auto j) { sums[j] = hn::MulAdd(value, load(b + j * ldb + k, lanes), sums[j]); });
  });
  unrolled<kCount>([&](auto j) { out[j] = sum_of(sums[j]); });
}

HWY_FLATTEN void dot_products(float* out, int64_t count, const float* a, const float* b, int64_t ldb,
                              int64_t length) {
  int64_t j = 0;
  for (; j + 4 <= count; j += 4) dot_products_at_once<4>(out + j, a, b + j * ldb, ldb, length);
  for (; j < count; ++j) dot_products_at_once<1>(out + j, a, b + j * ldb, ldb, length);
}

}  // namespace

int64_t float_panels_at_once(int64_t rows) {
  if (rows == 1) return kPanelsForOneRow;
  return rows == 2 ? kPanelsForTwoRows : 1;
}

void multiply_float32(const Strip& strip) { multiply_floats<NumberFormat::float32>(strip); }

#if TAPER_HAS_BFLOAT16_DOT_PRODUCTS
void multiply_bfloat16(const Strip& strip) { multiply_floats<NumberFormat::bfloat16>(strip); }
#endif

void add_float32_matmul_loops(Kernels& table) { table.dot_products = dot_products; }

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
