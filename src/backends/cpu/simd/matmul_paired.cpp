// The paired float32 micro-kernel and its packers. inner_loops/paired.h explains the method.
#include "backends/cpu/simd/paired.h"
#include "base/memory.h"

#if TAPER_HAS_PAIRED_KERNEL
HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// What is left to prefetch of Strip::prefetch, and how much of it goes with each six steps along K.
struct BlockPrefetch {
  uintptr_t next;
  int64_t bytes_in_step;
};

template <int kRows, int kVectors>
HWY_FLATTEN HWY_NOINLINE void paired_tile(const Strip& strip, int64_t first_row, BlockPrefetch& prefetch) {
  prefetch_results<kRows, kVectors>(strip, first_row);
  if (strip.partial) prefetch_tile<kRows, kVectors>(strip.partial + first_row * strip.ldp, strip.ldp);

  V sums[kRows][kVectors];
  const PairedBlock<float> block{as_floats(strip.a) + first_row * kPairedChunk, strip.chunk_stride,
                                 as_floats(strip.b), strip.segments[0].length};
  uintptr_t ahead = prefetch.next;
  const int64_t bytes_in_step = prefetch.bytes_in_step;
  sum_pairs(sums, block, [&] {
    const uintptr_t end = ahead + bytes_in_step;
    do {
      prefetch_to_l2(ahead);
      ahead += kCacheLine;
    } while (ahead < end);
    ahead = end;
  });
  prefetch.next = ahead;

  if (strip.partial) add_to_tile(sums, strip.partial + first_row * strip.ldp, strip.ldp, kLanes);
  if (!strip.raw_sums) {
    const auto* rows = reinterpret_cast<const BalancedRow<float>*>(strip.row_headers);
    finish_pairs(sums, rows + first_row, as_floats(strip.column_headers));
  }
  store_results(strip, first_row, sums, strip.raw_sums ? kLanes : strip.columns - (kVectors - 1) * kLanes);
}

// The tile of r rows and v vectors is entry (v - 1) * kPairedTileRows + r - 1.
template <int... kIndex>
constexpr auto paired_tiles(std::integer_sequence<int, kIndex...> /*unused*/) {
  return std::array{paired_tile<kIndex % kPairedTileRows + 1, kIndex / kPairedTileRows + 1>...};
}

}  // namespace

void multiply_paired(const Strip& strip) {
  static constexpr auto kTiles =
      paired_tiles(std::make_integer_sequence<int, kPairedTileRows * kTileVectors>());
  const auto* tiles_by_rows = &kTiles[(strip.columns - 1) / kLanes * kPairedTileRows];
  BlockPrefetch prefetch{reinterpret_cast<uintptr_t>(strip.b), 0};
  if (!strip.prefetch.empty()) {
    const int64_t steps = ceil_div(strip.rows, kPairedTileRows) * (strip.segments[0].length / kPairedSteps);
    // A short block must not bring in a long one all at once.
    const int64_t max_bytes = kPairedSteps * kTileColumns * int64_t{sizeof(Word)};
    const auto bytes = static_cast<int64_t>(strip.prefetch.size_bytes());
    prefetch = {reinterpret_cast<uintptr_t>(strip.prefetch.data()),
                std::min(ceil_div(bytes, std::max<int64_t>(steps, 1)), max_bytes)};
  }
  for_row_tiles<kPairedTileRows>(strip.rows, [&](int64_t first_row, int64_t rows) {
    tiles_by_rows[rows - 1](strip, first_row, prefetch);
  });
}

HWY_FLATTEN void pack_balanced_rows(const PackedLeft& out, const Strip& strip) {
  int64_t depth = 0;
  for (const Segment& segment : strip.segments) depth += segment.length;
  const bool gathers = strip.segments.size() > 1;
  const Scratch<float> gathered(gathers ? depth + kLanes : 0);
  const RowBalancer<float> balancer(depth);
  auto* const headers = reinterpret_cast<BalancedRow<float>*>(out.headers);
  for (int64_t row = 0; row < strip.rows; ++row) {
    const float* const start = as_floats(strip.row_of_a(row));
    float* to = gathered.data();
    for (const Segment& segment : gathers ? strip.segments : std::span<const Segment>()) {
      for_vectors(segment.length,
                  [&](int64_t i, int64_t n) { store(load(start + segment.offset + i, n), to + i); });
      to += segment.length;
    }
    const float* const in = gathers ? gathered.data() : start + strip.segments[0].offset;
    const float* const next = gathers || row + 1 == strip.rows ? in : as_floats(strip.row_of_a(row + 1));
    headers[row] =
        balancer.balance(reinterpret_cast<float*>(out.data) + row * kPairedChunk, out.chunk_stride, in, next);
  }
}

void balance_float_panel(Word* panel, int64_t depth) {
  balance_panel(reinterpret_cast<float*>(panel), depth);
}

void pack_balanced_panel(Word* out, int64_t width, const StridedMatrix& b, int64_t depth, int64_t columns) {
  pack_plain_panel(out + kBalancedPanelRows * width, width, b, depth, columns);
  balance_float_panel(out, depth);
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
#endif
