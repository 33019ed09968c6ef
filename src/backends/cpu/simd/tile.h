// What the micro-kernels share: the size of the default tile, the loop over the tiles of a strip, and the
// loop along K with its prefetching.
#pragma once

#include "backends/cpu/simd/vector.h"
#include "base/prefetch.h"

// Whether this is NEON, and not Highway's plain loops on an ARM machine.
#define TAPER_IS_NEON (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_EMU128)
// Whether some CPUs with this instruction set have an instruction for the dot product of four bytes.
#define TAPER_HAS_BYTE_DOT_PRODUCTS (TAPER_IS_NEON || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3)
// The same for two bfloat16 values, and for instructions that multiply whole matrices.
#define TAPER_HAS_BFLOAT16_DOT_PRODUCTS (TAPER_IS_NEON || HWY_TARGET == HWY_AVX3)
#define TAPER_HAS_MATRIX_UNITS (TAPER_IS_NEON || HWY_TARGET == HWY_AVX3)
// Whether some CPUs with this instruction set have adders beside their FMA units.
#define TAPER_HAS_PAIRED_KERNEL (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3)

// A loop that is always unrolled whole. In a large tile, GCC gives up on the nested lambdas of unrolled(),
// and leaves the sums in memory. NOLINTBEGIN(bugprone-macro-parentheses): `index` is a name that is
// declared.
#define TAPER_UNROLLED_FOR(index, count) \
  _Pragma("GCC unroll 32") for (int index = 0; index < (count); ++index)
// NOLINTEND(bugprone-macro-parentheses)

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {

// The default tile needs a register for each of its sums, one for each vector of a row of B, and one for a
// broadcast value of A. That makes 29 of 32 registers, or 15 of 16. Either way there are more independent
// sums than the 8 that keep two FMA units with a latency of 4 cycles busy.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

// Without a dot product instruction, x86 splits each word of bytes over two registers, which leaves room for
// fewer rows.
inline constexpr int kPlainByteTileRows = TAPER_IS_NEON ? kTileRows : 4;

// The tile for grouped convolutions has two sums for each row. With 32 vector registers its height is limited
// by the general registers, which hold a pointer to each row of A.
inline constexpr int kGroupedTileRows = kRegisters == 32 ? 10 : 6;

// The paired tile is as wide as the default one. It holds two rows of B, two values of A and two factors at
// once, which leaves room for one row less.
inline constexpr int kPairedTileRows = 5;

// The tile of the matrix units, and the words of K that one instruction takes.
inline constexpr int kMatrixTileRows = TAPER_IS_NEON ? 12 : 32;
inline constexpr int64_t kMatrixChunk = TAPER_IS_NEON ? 2 : 16;

// The steps along K in one iteration of the inner loop.
inline constexpr int kUnroll = 4;

// The micro-kernels and packers that the table in table.cpp names.
void multiply_float32(const Strip& strip);
int64_t float_panels_at_once(int64_t rows);
void multiply_grouped(const Strip& strip);
bool suits_grouped_convolution(const GemmShape& shape);
void multiply_bytes(const Strip& strip);
void multiply_bytes_by_dot_products(const Strip& strip);  // Only with TAPER_HAS_BYTE_DOT_PRODUCTS.
void multiply_bfloat16(const Strip& strip);               // Only with TAPER_HAS_BFLOAT16_DOT_PRODUCTS.
void pack_plain_panel(Word* out, int64_t width, const StridedMatrix& b, int64_t depth, int64_t columns);
// These are only with TAPER_HAS_MATRIX_UNITS.
void multiply_bytes_by_matrices(const Strip& strip);
void multiply_bfloat16_by_matrices(const Strip& strip);
void pack_chunks(const PackedLeft& out, const Strip& strip);
bool suits_matrix_units(const GemmShape& shape);
// Applies the strip's epilogues to complete raw sums of bytes or bfloat16, whose rows are kTileColumns apart.
void finish_word_sums(const Strip& strip, int64_t first_row, int64_t rows, const float* sums);
// These are only with TAPER_HAS_PAIRED_KERNEL.
void multiply_paired(const Strip& strip);
void pack_balanced_rows(const PackedLeft& out, const Strip& strip);
void pack_balanced_panel(Word* out, int64_t width, const StridedMatrix& b, int64_t depth, int64_t columns);
PairedDoubleLoops paired_double_loops();
void balance_float_panel(Word* panel, int64_t depth);

HWY_INLINE const float* as_floats(const Word* words) { return reinterpret_cast<const float*>(words); }

// How far the tiles of a strip have come in prefetching Strip::prefetch.
struct Prefetcher {
  uintptr_t next;
  int64_t step;  // The bytes to cover in each iteration of the inner loop.
};

// The loops have no lambdas, because GCC drops a call to a lambda that only prefetches.
template <int kRows, int kVectors>
HWY_INLINE void prefetch_tile(const float* first, int64_t stride) {
  constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < kVectors * kLanes; i += kLineFloats) __builtin_prefetch(first + row * stride + i);
  }
}

// Prefetches what a float32 tile touches after its loop along K. Those rows are too short and too far apart
// for the hardware to prefetch.
template <int kRows, int kVectors>
HWY_INLINE void prefetch_results(const Strip& strip, int64_t first_row) {
  if (strip.raw_sums) return;
  const UpcomingRows written = strip.final_c.data ? strip.final_c : UpcomingRows{strip.c, strip.ldc};
  const TileEpilogue& epilogue = strip.epilogue;
  const UpcomingRows read =
      epilogue.residual ? UpcomingRows{epilogue.residual, epilogue.residual_stride} : strip.program_operand;
  prefetch_tile<kRows, kVectors>(written.data + first_row * written.stride, written.stride);
  if (read.data) prefetch_tile<kRows, kVectors>(read.data + first_row * read.stride, read.stride);
}

// Calls body(r, v) for each row and vector of a tile. Both indices are compile-time constants.
template <int kRows, int kVectors, class Body>
HWY_INLINE void for_tile_vectors(Body body) {
  unrolled<kRows>([&](auto r) { unrolled<kVectors>([&](auto v) { body(r, v); }); });
}

// Calls step(k) for the offset of each word in a row of A, and prefetches along the way. The caller must be
// HWY_FLATTEN. If this function were HWY_INLINE instead, GCC would leave `step` as a call.
template <int kVectors, class Step>
void for_depth(const Strip& strip, Prefetcher& prefetcher, Step step) {
  // An iteration prefetches up to half as many bytes as it reads from B, so two tiles can bring in a whole
  // block. A tile that spans several panels is the only one of its strip, and leaves prefetching to the
  // hardware.
  constexpr int64_t kBytesRead = kUnroll * kVectors * kLanes * int64_t{sizeof(Word)};
  constexpr int kPrefetches = kVectors > kTileVectors ? 0 : (kBytesRead / 2 + kCacheLine - 1) / kCacheLine;
  uintptr_t ahead = prefetcher.next;
  const int64_t advance =
      std::min(kCacheLine, (prefetcher.step + kPrefetches - 1) / std::max(kPrefetches, 1));
  for (const Segment& segment : strip.segments) {
    int64_t k = segment.offset;
    const int64_t end = k + segment.length;
    for (; kPrefetches > 0 && k + kUnroll <= end; k += kUnroll) {
      unrolled<kUnroll>([&](auto u) {
        step(k + u);
        for (int i = u; i < kPrefetches; i += kUnroll) {
          prefetch_to_l2(ahead);
          ahead += advance;
        }
      });
    }
    for (; k < end; ++k) step(k);
  }
  prefetcher.next = ahead;
}

// Cuts rows into tiles of at most kMaxRows, and calls tile(first_row, rows) for each. The rows are shared out
// evenly, as a last tile of one or two rows would have too few sums to fill the pipeline.
template <int kMaxRows, class Tile>
HWY_INLINE void for_row_tiles(int64_t all_rows, Tile tile) {
  const int64_t tiles = (all_rows + kMaxRows - 1) / kMaxRows;
  const int64_t rows = all_rows / tiles;
  const int64_t taller_tiles = all_rows % tiles;
  for (int64_t i = 0; i < tiles; ++i)
    tile(i * rows + std::min(i, taller_tiles), rows + (i < taller_tiles ? 1 : 0));
}

// Cuts the strip into tiles of at most kMaxRows rows, and calls tile(first_row, rows, prefetcher) for each.
template <int kMaxRows, class Tile>
void for_tiles(const Strip& strip, Tile tile) {
  const int64_t tiles = (strip.rows + kMaxRows - 1) / kMaxRows;
  // With nothing to prefetch, the inner loop prefetches the start of B again and again, and so needs no
  // branch.
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(strip.b), 0};
  if (!strip.prefetch.empty()) {
    int64_t iterations = 0;
    for (const Segment& segment : strip.segments) iterations += segment.length / kUnroll * tiles;
    prefetcher.next = reinterpret_cast<uintptr_t>(strip.prefetch.data());
    prefetcher.step = static_cast<int64_t>(strip.prefetch.size_bytes()) / (iterations + 1) + 1;
  }
  for_row_tiles<kMaxRows>(strip.rows,
                          [&](int64_t first_row, int64_t rows) { tile(first_row, rows, prefetcher); });
}

template <int kRows, int kVectors, class X>
HWY_INLINE void clear_tile(X (&sums)[kRows][kVectors]) {
  TAPER_UNROLLED_FOR (r, kRows) {
    TAPER_UNROLLED_FOR (v, kVectors) sums[r][v] = hn::Zero(hn::DFromV<X>());
  }
}

// These two touch only the first `last_lanes` lanes of each row's last vector. One test serves the whole
// tile.
template <int kRows, int kVectors, class T>
HWY_INLINE void add_to_tile(Vector<T> (&sums)[kRows][kVectors], const T* rows, int64_t stride,
                            int64_t last_lanes) {
  constexpr int kLast = kVectors - 1;
  TAPER_UNROLLED_FOR (r, kRows) {
    TAPER_UNROLLED_FOR (v, kLast) sums[r][v] += load(rows + r * stride + v * kLanesOf<T>);
  }
  rows += kLast * kLanesOf<T>;
  if (last_lanes >= kLanesOf<T>) {
    TAPER_UNROLLED_FOR (r, kRows) sums[r][kLast] += load(rows + r * stride);
  } else {
    TAPER_UNROLLED_FOR (r, kRows) sums[r][kLast] += load(rows + r * stride, last_lanes);
  }
}

template <int kRows, int kVectors, class T>
HWY_INLINE void store_rows(const Vector<T> (&sums)[kRows][kVectors], T* rows, int64_t stride,
                           int64_t last_lanes) {
  constexpr int kLast = kVectors - 1;
  TAPER_UNROLLED_FOR (r, kRows) {
    TAPER_UNROLLED_FOR (v, kLast) store(sums[r][v], rows + r * stride + v * kLanesOf<T>);
  }
  rows += kLast * kLanesOf<T>;
  if (last_lanes >= kLanesOf<T>) {
    TAPER_UNROLLED_FOR (r, kRows) store(sums[r][kLast], rows + r * stride);
  } else {
    TAPER_UNROLLED_FOR (r, kRows) store(sums[r][kLast], rows + r * stride, last_lanes);
  }
}

template <int kRows, int kVectors>
HWY_INLINE void clamp_tile(V (&sums)[kRows][kVectors], const TileEpilogue& epilogue) {
  if (!epilogue.clamp) return;
  TAPER_UNROLLED_FOR (r, kRows) {
    TAPER_UNROLLED_FOR (v, kVectors)
      sums[r][v] = clamp(sums[r][v], splat(epilogue.low), splat(epilogue.high));
  }
}

// Applies the epilogue to a tile of complete float32 sums, and stores the tile in C. Only the first
// `last_lanes` lanes of each row's last vector are read and written.
template <int kRows, int kVectors>
HWY_INLINE void store_results(const Strip& strip, int64_t first_row, V (&sums)[kRows][kVectors],
                              int64_t last_lanes) {
  const TileEpilogue& epilogue = strip.epilogue;
  if (epilogue.bias) add_to_tile(sums, epilogue.bias, 0, last_lanes);
  if (epilogue.residual)
    add_to_tile(sums, epilogue.residual + first_row * epilogue.residual_stride, epilogue.residual_stride,
                last_lanes);
  clamp_tile(sums, epilogue);
  store_rows(sums, strip.c + first_row * strip.ldc, strip.ldc, last_lanes);
}

// The same for sums that still lack the strip's partial sums.
template <int kRows, int kVectors>
HWY_INLINE void store_tile(const Strip& strip, int64_t first_row, V (&sums)[kRows][kVectors],
                           int64_t last_lanes) {
  if (strip.partial) add_to_tile(sums, strip.partial + first_row * strip.ldp, strip.ldp, last_lanes);
  store_results(strip, first_row, sums, last_lanes);
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
