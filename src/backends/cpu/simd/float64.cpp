// The float64 loops other than the pointwise ones: the tile of a matmul, and a sum.
#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

using Doubles = Vector<double>;
constexpr int64_t kDoubleLanes = kLanesOf<double>;

// The tile has as many rows and vectors as the default float32 one. If the matrix has fewer rows, the tile
// computes the last one again, and does not store the repeats.
template <int kVectors>
HWY_FLATTEN void multiply_doubles(const DoubleTile& tile) {
  if constexpr (kVectors > 1) {
    if (tile.columns <= (kVectors - 1) * kDoubleLanes) return multiply_doubles<kVectors - 1>(tile);
  }
  const auto lanes = [&](int v) { return v + 1 < kVectors ? kDoubleLanes : tile.columns - v * kDoubleLanes; };
  Doubles sums[kTileRows][kVectors];
  const double* a[kTileRows];
  unrolled<kTileRows>([&](auto r) {
    const int64_t row = std::min<int64_t>(r, tile.rows - 1);
    a[r] = tile.a + row * tile.a_row_stride;
    unrolled<kVectors>([&](auto v) {
      sums[r][v] = tile.start ? load(tile.start + row * tile.start_stride + v * kDoubleLanes, lanes(v))
                              : splat<double>(0);
    });
  });
  const double* b = tile.b;
  int64_t offset = 0;
  for (int64_t k = tile.depth; k > 0; --k, offset += tile.a_column_stride, b += kVectors * kDoubleLanes) {
    Doubles weights[kVectors];
    unrolled<kVectors>([&](auto v) { weights[v] = load(b + v * kDoubleLanes); });
    unrolled<kTileRows>([&](auto r) {
      const Doubles value = splat<double>(a[r][offset]);
      unrolled<kVectors>([&](auto v) { accumulate(sums[r][v], value, weights[v]); });
    });
  }
  unrolled<kTileRows>([&](auto r) {
    if (r >= tile.rows) return;
    unrolled<kVectors>(
        [&](auto v) { store(sums[r][v], tile.c + r * tile.ldc + v * kDoubleLanes, lanes(v)); });
  });
}

double sum_doubles(const double* in, int64_t count) {
  Doubles total = splat<double>(0);
  for (int64_t i = 0; i < count; i += kDoubleLanes) total = total + load(in + i, count - i);
  return hn::GetLane(hn::SumOfLanes(hn::DFromV<Doubles>(), total));
}

}  // namespace

void add_float64_loops(Kernels& table) {
  table.double_tile = {kTileRows, kTileVectors * kDoubleLanes};
  table.multiply_doubles = multiply_doubles<kTileVectors>;
  table.sum_doubles = sum_doubles;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
