// Kernels that hold a tile of results in registers: matrix products and transposition.
#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

constexpr int span_of(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }
int64_t span(int64_t rows) { return rows > kMaxRows ? 1 : span_of(static_cast<int>(rows)); }

// Past kMaxVectors, the vectors are those of the following panels.
template <int kRows, int kVectors, bool kWhole>
HWY_FLATTEN HWY_NOINLINE void multiply_tile(const Strip& s, int64_t row, Prefetcher& prefetcher) {
  const int64_t last = kWhole ? kLanes : s.columns - (kVectors - 1) * kLanes;
  const auto lanes = [&](auto v) { return v == kVectors - 1 ? last : kLanes; };
  const int64_t ldb = s.ldb;
  const int64_t panel_stride = s.panel_stride;
  V sum[kRows][kVectors];
  const auto each = [&](auto body) {
    unrolled<kRows>([&](auto r) { unrolled<kVectors>([&](auto v) { body(r, v); }); });
  };
  const auto add_rows = [&](const float* from, int64_t stride) {
    each([&](auto r, auto v) { sum[r][v] += load(from + (row + r) * stride + v * kLanes, lanes(v)); });
  };

  each([&](auto r, auto v) { sum[r][v] = splat(0); });
  const float* start[kRows];
  unrolled<kRows>(
      [&](auto r) { start[r] = s.a + (s.row_offsets ? s.row_offsets[row + r] : (row + r) * s.lda); });
  // Rows of C and of the residual are too short and far apart for the hardware to fetch ahead.
  const auto fetch_rows = [&](const float* first, int64_t stride) {
    unrolled<kRows>([&](auto r) {
      for (int64_t i = 0; i < kVectors * kLanes; i += kLine / 4)
        __builtin_prefetch(first + (row + r) * stride + i);
    });
  };
  fetch_rows(s.c, s.ldc);
  if (s.tail.residual) fetch_rows(s.tail.residual, s.tail.ldr);
  const float* b = s.b;
  for_depth<kVectors>(s, prefetcher, [&](int64_t k) {
    V weights[kVectors];
    unrolled<kVectors>(
        [&](auto v) { weights[v] = load(b + v / kMaxVectors * panel_stride + v % kMaxVectors * kLanes); });
    b += ldb;
    unrolled<kRows>([&](auto r) {
      const V value = splat(start[r][k]);
      unrolled<kVectors>([&](auto v) { accumulate(sum[r][v], value, weights[v]); });
    });
  });

  if (s.partial) add_rows(s.partial, s.ldp);
  if (s.tail.bias) add_rows(s.tail.bias, 0);
  if (s.tail.residual) add_rows(s.tail.residual, s.tail.ldr);
  if (s.tail.clamp)
    each([&](auto r, auto v) { sum[r][v] = clamp(sum[r][v], splat(s.tail.low), splat(s.tail.high)); });
  const int64_t ldc = s.ldc;
  float* const c = s.c + row * ldc;
  each([&](auto r, auto v) { store(sum[r][v], c + r * ldc + v * kLanes, lanes(v)); });
}

using TileFunction = void (*)(const Strip&, int64_t, Prefetcher&);

// By vectors and then by rows. The last group is of full panels.
template <int... kIndex>
constexpr std::array<TileFunction, sizeof...(kIndex)> tile_table(
    std::integer_sequence<int, kIndex...> /*unused*/) {
  return {multiply_tile < kIndex % kMaxRows + 1, std::min(kIndex / kMaxRows + 1, kMaxVectors),
          kIndex / kMaxRows == kMaxVectors > ...};
}

void multiply(const Strip& s) {
  static constexpr auto kTiles = tile_table(std::make_integer_sequence<int, kMaxRows*(kMaxVectors + 1)>());
  if (s.columns > kMaxVectors * kLanes) {
    Prefetcher prefetcher{};
    return s.rows == 1 ? multiply_tile<1, span_of(1) * kMaxVectors, true>(s, 0, prefetcher)
                       : multiply_tile<2, span_of(2) * kMaxVectors, true>(s, 0, prefetcher);
  }
  const TileFunction* by_rows =
      &kTiles[(s.columns == kMaxVectors * kLanes ? kMaxVectors : (s.columns - 1) / kLanes) * kMaxRows];
  for_tiles<kMaxRows>(
      s, [&](int64_t row, int64_t rows, Prefetcher& prefetcher) { by_rows[rows - 1](s, row, prefetcher); });
}

template <int kCount>
HWY_INLINE void dot_tile(float* out, const float* a, const float* b, int64_t ldb, int64_t length) {
  V sum[kCount];
  unrolled<kCount>([&](auto j) { sum[j] = splat(0); });
  for_vectors(length, [&](int64_t k, int64_t n) {
    const V value = load(a + k, n);
    unrolled<kCount>([&](auto j) { sum[j] = hn::MulAdd(value, load(b + j * ldb + k, n), sum[j]); });
  });
  unrolled<kCount>([&](auto j) { out[j] = sum_of(sum[j]); });
}

HWY_FLATTEN void dots(float* out, int64_t count, const float* a, const float* b, int64_t ldb,
                      int64_t length) {
  int64_t j = 0;
  for (; j + 4 <= count; j += 4) dot_tile<4>(out + j, a, b + j * ldb, ldb, length);
  for (; j < count; ++j) dot_tile<1>(out + j, a, b + j * ldb, ldb, length);
}

// Four values from every fourth row, for as many rows as fill the vector.
template <class D>
HWY_INLINE hn::Vec<D> load_quads(D d, const float* in, int64_t ldi) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return hn::LoadU(d, in);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_quads(half, in + hn::MaxLanes(half) * ldi, ldi), load_quads(half, in, ldi));
  }
}

// Four columns, of as many rows as the vector has lanes.
template <class D>
HWY_INLINE void transpose_columns(D d, float* out, int64_t ldo, const float* in, int64_t ldi) {
  const auto r0 = load_quads(d, in, ldi);
  const auto r1 = load_quads(d, in + ldi, ldi);
  const auto r2 = load_quads(d, in + 2 * ldi, ldi);
  const auto r3 = load_quads(d, in + 3 * ldi, ldi);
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
      const int64_t end = std::min(band + 16, tiled_rows);
      int64_t i = band;
      for (; i + kLanes <= end; i += kLanes)
        transpose_columns(kF, out + j * ldo + i, ldo, in + i * ldi + j, ldi);
      for (; i < end; i += 4)
        transpose_columns(hn::FixedTag<float, 4>(), out + j * ldo + i, ldo, in + i * ldi + j, ldi);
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
  table.span = span;
  table.max_tile_rows = kMaxRows;
  table.dots = dots;
  table.transpose = transpose;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
