// The paired kernel in float64. inner_loops/paired.h explains the method.
#include "backends/cpu/simd/paired.h"

#if TAPER_HAS_PAIRED_KERNEL
HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

HWY_FLATTEN BalancedRow<double> balance_row(double* out, int64_t chunk_stride, const double* in,
                                            int64_t depth) {
  return RowBalancer<double>(depth).balance(out, chunk_stride, in, in);
}

HWY_FLATTEN void multiply_tile(const PairedDoubleTile& tile) {
  constexpr int64_t kWidth = kPairedWidth<double>;
  Vector<double> sums[kPairedTileRows][kTileVectors];
  sum_pairs(
      sums,
      PairedBlock<double>{tile.a, tile.chunk_stride, tile.panel + kBalancedPanelRows * kWidth, tile.depth},
      [] {});
  finish_pairs(sums, tile.row_headers, tile.panel);
  double results[kPairedTileRows * kWidth];
  store_rows(sums, results, kWidth, kLanesOf<double>);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for_vectors<double>(tile.columns, [&](int64_t j, int64_t lanes) {
      const Vector<double> sum = load(results + row * kWidth + j);
      store(tile.start ? sum + load(tile.start + row * tile.start_stride + j, lanes) : sum,
            tile.c + row * tile.ldc + j, lanes);
    });
  }
}

}  // namespace

PairedDoubleLoops paired_double_loops() {
  return {kPairedTileRows, balance_row, balance_panel<double>, multiply_tile};
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
#endif
