// The float32 micro-kernel for grouped convolutions with few channels in a group, as in RegNet and ResNeXt.
//
// A group's outputs fit in one vector. The default tile then has too few sums to hide the latency of an FMA,
// needs one load for every FMA, and with half a vector of outputs also wastes half its lanes.
//
// This tile takes two steps of K at once. It broadcasts two neighbouring values of A as one 64-bit number,
// and interleaves two rows of B to match. Each column so has two lanes, one for the even k and one for the
// odd k, which are added at the end. That halves the loads of A, and fills every lane. The rows of B are
// interleaved in registers, so the kernel reads the same panels as the default one.
#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// Returns a[0] in the even lanes and a[1] in the odd lanes.
HWY_INLINE V broadcast_pair(const float* a) {
  double both = 0;
  std::memcpy(&both, a, sizeof both);
  return hn::BitCast(kF, splat<double>(both));
}

// For a panel with more than half a vector of columns. Its two rows make two vectors.
struct WholeVector {
  static constexpr int kVectors = 2;

  static HWY_INLINE void interleave(V even, V odd, V (&out)[kVectors]) {
    out[0] = hn::InterleaveLower(kF, even, odd);
    out[1] = hn::InterleaveUpper(kF, even, odd);
  }
  // Returns the total of each column. Interleaving twice more undoes the interleaving above.
  static HWY_INLINE V add_pairs(const V (&sums)[kVectors]) {
    const V low = hn::InterleaveLower(kF, sums[0], sums[1]);
    const V high = hn::InterleaveUpper(kF, sums[0], sums[1]);
    return hn::InterleaveLower(kF, low, high) + hn::InterleaveUpper(kF, low, high);
  }
};

// For a panel with at most half a vector of columns. Its two rows make one vector.
struct HalfVector {
  static constexpr int kVectors = 1;

  static HWY_INLINE void interleave(V even, V odd, V (&out)[kVectors]) {
    static constexpr auto kOrder = [] {
      std::array<int32_t, kLanes> order{};
      for (int i = 0; i < kLanes; ++i) order[i] = i / 2 + i % 2 * static_cast<int>(kLanes / 2);
      return order;
    }();
    out[0] =
        hn::TableLookupLanes(hn::ConcatLowerLower(kF, odd, even), hn::SetTableIndices(kF, kOrder.data()));
  }
  static HWY_INLINE V add_pairs(const V (&sums)[kVectors]) {
    return hn::ConcatEven(kF, sums[0], sums[0]) + hn::ConcatOdd(kF, sums[0], sums[0]);
  }
};

// If the strip has fewer than kRows rows left, the tile computes the last one again, and does not store the
// repeats. That saves a copy of this code for every height.
template <class Width, int kRows>
void grouped_tile(const Strip& strip, int64_t first_row) {
  constexpr int kVectors = Width::kVectors;
  V sums[kRows][kVectors];
  for_tile_vectors<kRows, kVectors>([&](auto r, auto v) { sums[r][v] = splat(0); });
  const int64_t rows = strip.rows - first_row;
  const float* a[kRows];
  if (rows >= kRows)
    unrolled<kRows>([&](auto r) { a[r] = as_floats(strip.row_of_a(first_row + r)); });
  else
    unrolled<kRows>(
        [&](auto r) { a[r] = as_floats(strip.row_of_a(first_row + std::min<int64_t>(r, rows - 1))); });

  const auto add_products = [&](V even, V odd, auto pair_of_row) {
    V weights[kVectors];
    Width::interleave(even, odd, weights);
    unrolled<kRows>([&](auto r) {
      const V pair = pair_of_row(r);
      unrolled<kVectors>([&](auto v) { accumulate(sums[r][v], pair, weights[v]); });
    });
  };
  const float* b = as_floats(strip.b);
  const int64_t ldb = strip.ldb;
  for (const Segment& segment : strip.segments) {
    int64_t k = segment.offset;
    const int64_t end = k + segment.length;
    for (; k + 2 <= end; k += 2, b += 2 * ldb)
      add_products(load(b), load(b + ldb), [&](auto r) { return broadcast_pair(a[r] + k); });
    // The last value of an odd segment is paired with 0 on both sides, so that an infinity does not become
    // NaN.
    if (k < end) {
      add_products(load(b), splat(0), [&](auto r) { return hn::OddEven(splat(0), splat(a[r][k])); });
      b += ldb;
    }
  }

  V totals[kRows][1];
  unrolled<kRows>([&](auto r) { totals[r][0] = Width::add_pairs(sums[r]); });
  if (rows >= kRows) return store_tile(strip, first_row, totals, strip.columns);
  V spilled[kRows][1][1];
  unrolled<kRows>([&](auto r) { spilled[r][0][0] = totals[r][0]; });
  for (int64_t r = 0; r < rows; ++r) store_tile(strip, first_row + r, spilled[r], strip.columns);
}

template <class Width>
HWY_FLATTEN HWY_NOINLINE void grouped_strip(const Strip& strip) {
  constexpr int kHalfRows = kGroupedTileRows / 2;
  int64_t row = 0;
  for (; strip.rows - row > kHalfRows; row += kGroupedTileRows)
    grouped_tile<Width, kGroupedTileRows>(strip, row);
  if (row < strip.rows) grouped_tile<Width, kHalfRows>(strip, row);
}

}  // namespace

// Odd segments end in a half step, which with SSE makes the tile slower than the default one. The choice does
// not depend on the rows, so an image has the same result in a batch of any size.
bool suits_grouped_convolution(const GemmShape& shape) {
  if (shape.segments.empty() || shape.n > kLanes) return false;
  return shape.segments[0].length % 2 == 0 || (kLanes == 16 && shape.segments[0].length > 4);
}

void multiply_grouped(const Strip& strip) {
  if (strip.columns > kLanes / 2)
    grouped_strip<WholeVector>(strip);
  else
    grouped_strip<HalfVector>(strip);
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
