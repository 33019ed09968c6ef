// The float64 kernels other than steps: a tile of a matrix product, and a sum.
#include "backends/cpu/simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

using W = Vector<double>;
constexpr int64_t kWide = kLanesOf<double>;
constexpr int kRows = DoubleTile::kRows, kMostVectors = kRegisters / 8;

// Rows past the last repeat it, and are not stored.
template <int kVectors>
HWY_FLATTEN void multiply(const DoubleTile& t) {
  if constexpr (kVectors > 1) {
    if (t.columns <= (kVectors - 1) * kWide) return multiply<kVectors - 1>(t);
  }
  const auto lanes = [&](int v) { return v + 1 < kVectors ? kWide : t.columns - v * kWide; };
  W sums[kRows][kVectors];
  const double* a[kRows];
  unrolled<kRows>([&](auto i) {
    const int64_t row = std::min<int64_t>(i, t.rows - 1);
    a[i] = t.a + row * t.a_row_stride;
    unrolled<kVectors>([&](auto v) {
      sums[i][v] = t.start ? load(t.start + row * t.start_stride + v * kWide, lanes(v)) : splat<double>(0);
    });
  });
  const double* b = t.b;
  for (int64_t k = t.depth, at = 0; k > 0; --k, at += t.a_column_stride, b += kVectors * kWide) {
    W right[kVectors];
    unrolled<kVectors>([&](auto v) { right[v] = load(b + v * kWide); });
    unrolled<kRows>([&](auto i) {
      const W left = splat<double>(a[i][at]);
      unrolled<kVectors>([&](auto v) { accumulate(sums[i][v], left, right[v]); });
    });
  }
  unrolled<kRows>([&](auto i) {
    if (i < t.rows)
      unrolled<kVectors>([&](auto v) { store(sums[i][v], t.c + i * t.ldc + v * kWide, lanes(v)); });
  });
}

double sum(const double* in, int64_t count) {
  W total = splat<double>(0);
  for (int64_t i = 0; i < count; i += kWide) total = total + load(in + i, count - i);
  return hn::GetLane(hn::SumOfLanes(hn::DFromV<W>(), total));
}

}  // namespace

void add_doubles(Kernels& table) {
  table.double_panel_width = kMostVectors * kWide;
  table.multiply_doubles = multiply<kMostVectors>;
  table.sum_doubles = sum;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
