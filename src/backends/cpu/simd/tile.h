// What the tiles of every matrix product share: their size, and their walk along K.
#pragma once

#include "backends/cpu/simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {

// A tile needs rows * vectors sums, one row of B and one broadcast: 29 of 32 registers, or 15 of 16.
// Either is more sums than FMA latency (4) times ports (2).
inline constexpr int kMaxRows = 6;
inline constexpr int kMaxVectors = kRegisters == 32 ? 4 : 2;
inline constexpr int kUnroll = 4;
inline constexpr int64_t kLine = 64;

struct Prefetcher {
  uintptr_t next;
  int64_t step;
};

HWY_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Calls step(k) for each place in the rows of A. A tile flattens it; as HWY_INLINE, GCC would leave `step` a
// call.
template <int kVectors, class Body>
void for_depth(const Strip& s, Prefetcher& prefetcher, Body step) {
  // Half the lines that a turn of the loop reads: two tiles are enough to bring in a whole block.
  constexpr int kPrefetches =
      kVectors > kMaxVectors ? 0 : (kUnroll * kVectors * kLanes * 2 + kLine - 1) / kLine;
  uintptr_t ahead = prefetcher.next;
  const int64_t advance = std::min(kLine, (prefetcher.step + kPrefetches - 1) / std::max(kPrefetches, 1));
  for (const Segment& segment : s.segments) {
    int64_t k = segment.offset;
    const int64_t end = k + segment.length;
    for (; kPrefetches > 0 && k + kUnroll <= end; k += kUnroll) {
      unrolled<kUnroll>([&](auto u) {
        step(k + u);
        for (int i = u; i < kPrefetches; i += kUnroll, ahead += advance) prefetch(ahead);
      });
    }
    for (; k < end; ++k) step(k);
  }
  prefetcher.next = ahead;
}

// Calls tile(first row, rows, prefetcher) over the strip.
template <int kMostRows, class Body>
void for_tiles(const Strip& s, Body tile) {
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(s.b), 0};
  const int64_t tiles = (s.rows + kMostRows - 1) / kMostRows;
  if (!s.upcoming.empty()) {
    int64_t turns = 0;
    for (const Segment& segment : s.segments) turns += segment.length / kUnroll * tiles;
    prefetcher = {reinterpret_cast<uintptr_t>(s.upcoming.data()),
                  static_cast<int64_t>(s.upcoming.size_bytes()) / (turns + 1) + 1};
  }
  // Rows are shared out evenly, as a tile of one or two has too few sums to fill the pipeline.
  const int64_t rows = s.rows / tiles;
  const int64_t taller = s.rows % tiles;
  for (int64_t i = 0; i < tiles; ++i)
    tile(i * rows + std::min(i, taller), rows + (i < taller ? 1 : 0), prefetcher);
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
