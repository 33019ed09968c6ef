// Matmuls of float32 inputs with weights of 16, 8 or 4 bits. The weights become floats only in registers or
// in a buffer that stays in cache, so main memory is read at their small size.
#include "backends/cpu/simd/tile.h"
#include "base/numbers.h"
#include "build_options.h"
#include "core/fused/quant_params.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

HWY_INLINE void prefetch_ahead(const Word* words, intptr_t bytes) {
  prefetch_to_l2(reinterpret_cast<uintptr_t>(words) + bytes);
}

// Loads a vector of words, and returns value number kIndex of each word as a float.
template <NumberFormat kFormat, int kIndex>
HWY_INLINE V load_widened(const Word* from) {
  const auto words = hn::BitCast(kI, load(as_floats(from)));
  if constexpr (kFormat == NumberFormat::bfloat16) {
    return hn::BitCast(kF, kIndex == 0 ? hn::ShiftLeft<16>(words) : words & splat<int32_t>(-0x10000));
  } else if constexpr (kFormat == NumberFormat::float16) {
#if HWY_TARGET == HWY_SSE4 || HWY_TARGET == HWY_EMU128  // Highway's conversion loses infinities on these.
    Float16 halves[2 * kLanes];
    float lanes[kLanes];
    std::memcpy(halves, as_floats(from), sizeof halves);
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = static_cast<float>(halves[2 * i + kIndex]);
    return load(lanes);
#else
    const hn::Rebind<hwy::float16_t, Floats> tag;
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(from);
    const V low = hn::PromoteTo(kF, hn::LoadU(tag, halves));
    const V high = hn::PromoteTo(kF, hn::LoadU(tag, halves + kLanes));
    return kIndex == 0 ? hn::ConcatEven(kF, high, low) : hn::ConcatOdd(kF, high, low);
#endif
  } else {
    constexpr int kBits = 32 / values_per_word(kFormat);
#if HWY_TARGET == \
    HWY_AVX3  // A permutation reads only the low four bits of each index, so it is a table look-up.
    if constexpr (kBits == 4) {
      const __m512 values = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1);
      return V{_mm512_permutexvar_ps(hn::ShiftRight<4 * kIndex>(words).raw, values)};
    }
#endif
    // Shifting the value to the top and back extends its sign.
    return hn::ConvertTo(kF, hn::ShiftRight<32 - kBits>(hn::ShiftLeft<32 - kBits*(kIndex + 1)>(words)));
  }
}

// Returns the scales of row `k` of the panel, for a vector of columns from `column` on.
template <NumberFormat kFormat>
HWY_INLINE V load_scales(const LowPrecisionPanel& panel, int64_t k, int64_t column) {
  if constexpr (kFormat == NumberFormat::int4) {
    const int64_t group = k / kInt4Group;
    const Word* pairs = panel.group_scales + group / 2 * panel.width + column;
    return group % 2 == 0 ? load_widened<NumberFormat::bfloat16, 0>(pairs)
                          : load_widened<NumberFormat::bfloat16, 1>(pairs);
  } else {
    if (!panel.column_scales || column >= panel.columns) return splat(1);
    return load(panel.column_scales + column, panel.columns - column);
  }
}

template <NumberFormat kFormat>
HWY_FLATTEN void widen_rows(float* out, const LowPrecisionPanel& given, int64_t first, int64_t count) {
  constexpr int kPerWord = values_per_word(kFormat);
  const LowPrecisionPanel panel = given;  // No store can alias a local copy.
  const Word* words = panel.data + first / kPerWord * panel.width;
  for (int64_t k = 0; k < count; k += kPerWord, words += panel.width, out += kPerWord * panel.width) {
    for (int64_t j = 0; j < panel.width; j += kLanes) {
      prefetch_ahead(words + j, kReadAhead);
      const V scale = load_scales<kFormat>(panel, first + k, j);
      V values[kPerWord];
      unrolled<kPerWord>([&](auto i) { values[i] = load_widened<kFormat, i>(words + j) * scale; });
      unrolled<kPerWord>([&](auto i) { store(values[i], out + i * panel.width + j); });
    }
  }
}

// A line of int4 values takes so many FMAs that they would wait for each other. So a row has two sets of
// sums, for the even and the odd k, which leaves registers for fewer rows.
constexpr int sum_sets_for(NumberFormat format) { return format == NumberFormat::int4 ? 2 : 1; }
constexpr int max_rows_for(NumberFormat format) { return 4 / sum_sets_for(format); }

// Multiplies kRows rows of A by the first kVectors vectors of the panel. The scales are applied to the sums:
// once for each group of int4 values, and otherwise once in all. A row's result is the same in every tile.
template <NumberFormat kFormat, int kRows, int kVectors>
HWY_FLATTEN void widening_tile(float* out, const float* a, int64_t lda, const LowPrecisionPanel& given,
                               int64_t depth, intptr_t ahead) {
  constexpr int kPerWord = values_per_word(kFormat);
  constexpr int kSets = sum_sets_for(kFormat);
  const LowPrecisionPanel panel = given;  // No store can alias a local copy.
  V totals[kRows][kVectors];
  clear_tile(totals);
  const Word* words = panel.data;
  const int64_t group = kFormat == NumberFormat::int4 ? kInt4Group : depth;
  for (int64_t first = 0; first < depth; first += group) {
    V sums[kSets * kRows][kVectors];
    clear_tile(sums);
    for (int64_t k = first; k < first + group; k += kPerWord, words += panel.width) {
      for (int64_t j = 0; j < kVectors * kLanes; j += kCacheLine / int64_t{sizeof(Word)})
        prefetch_ahead(words + j, ahead);
      unrolled<kPerWord>([&](auto i) {
        V weights[kVectors];
        TAPER_UNROLLED_FOR (v, kVectors) weights[v] = load_widened<kFormat, i>(words + v * kLanes);
        TAPER_UNROLLED_FOR (r, kRows) {
          const V value = splat(a[r * lda + k + i]);
          TAPER_UNROLLED_FOR (v, kVectors) accumulate(sums[r * kSets + i % kSets][v], value, weights[v]);
        }
      });
    }
    TAPER_UNROLLED_FOR (v, kVectors) {
      const V scale = load_scales<kFormat>(panel, first, v * kLanes);
      TAPER_UNROLLED_FOR (r, kRows) {
        if constexpr (kFormat == NumberFormat::int4)
          totals[r][v] = hn::MulAdd(sums[2 * r][v] + sums[2 * r + 1][v], scale, totals[r][v]);
        else
          totals[r][v] = sums[r][v] * scale;
      }
    }
  }
  store_rows(totals, out, panel.width, kLanes);
}

// Calls body(format), with the format as a compile-time constant.
template <class Body>
HWY_INLINE void with_format(NumberFormat format, Body body) {
  using enum NumberFormat;
  if (format == bfloat16) body(std::integral_constant<NumberFormat, bfloat16>());
  if (format == float16) body(std::integral_constant<NumberFormat, float16>());
  if (format == int8) body(std::integral_constant<NumberFormat, int8>());
  if (format == int4) body(std::integral_constant<NumberFormat, int4>());
}

void widen(float* out, const LowPrecisionPanel& panel, int64_t first, int64_t count) {
  with_format(panel.format, [&](auto format) { widen_rows<format>(out, panel, first, count); });
}

void multiply_widening(float* out, const float* a, int64_t lda, int64_t rows, const LowPrecisionPanel& panel,
                       int64_t depth, intptr_t ahead) {
  with_format(panel.format, [&](auto format) {
    constexpr int kMaxRows = max_rows_for(format);
    decltype(&widening_tile<format, 1, 1>) tiles[kMaxRows] = {};
    unrolled<kTileVectors>([&](auto v) {
      if (ceil_div(panel.columns, kLanes) != v + 1) return;
      unrolled<kMaxRows>([&](auto r) { tiles[r] = widening_tile<format, r + 1, v + 1>; });
    });
    for_row_tiles<kMaxRows>(rows, [&](int64_t row, int64_t count) {
      tiles[count - 1](out + row * panel.width, a + row * lda, lda, panel, depth, ahead);
    });
  });
}

// Loads a vector of values that follow each other in memory. int4 values must have become bytes.
template <NumberFormat kFormat>
HWY_INLINE V load_in_a_row(const Word* row, int64_t first) {
  if constexpr (kFormat == NumberFormat::float32) {
    return load(as_floats(row) + first);
  } else if constexpr (kFormat == NumberFormat::bfloat16) {
    const auto halves =
        hn::LoadU(hn::Rebind<uint16_t, Floats>(), reinterpret_cast<const uint16_t*>(row) + first);
    return hn::BitCast(kF, hn::ShiftLeft<16>(hn::PromoteTo(kI, halves)));
  } else if constexpr (kFormat == NumberFormat::float16) {
    const Word* const words = row + first / 2;
    float lanes[2 * kLanes];
    hn::StoreInterleaved2(load_widened<kFormat, 0>(words), load_widened<kFormat, 1>(words), kF, lanes);
    return load(lanes);
  } else {
    const auto bytes = hn::LoadU(hn::Rebind<int8_t, Floats>(), reinterpret_cast<const int8_t*>(row) + first);
    return hn::ConvertTo(kF, hn::PromoteTo(kI, bytes));
  }
}

// Replaces each 4-bit value in `count` words by a byte that holds its level.
HWY_INLINE void look_up_levels(Word* out, const Word* in, int64_t count, const Int4Levels& levels) {
  constexpr hn::ScalableTag<uint8_t> kBytes;
  alignas(16) uint8_t by_nibble[16];
  for (int i = 0; i < 16; ++i) by_nibble[i] = static_cast<uint8_t>(int4_level(levels, i));
  const auto table = hn::LoadDup128(kBytes, by_nibble);
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto pairs = hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(in + i));
    hn::StoreInterleaved2(hn::TableLookupBytes(table, pairs & hn::Set(kBytes, 15)),
                          hn::TableLookupBytes(table, hn::ShiftRight<4>(pairs)), kBytes,
                          reinterpret_cast<uint8_t*>(out + 2 * i));
  }
}

// The words are transposed before they are widened, as there are fewer of them than values.
template <NumberFormat kFormat>
HWY_FLATTEN void widen_columns(float* out, int64_t width, const LowPrecisionPanel& given,
                               const Int4Levels& levels, int64_t first, int64_t count) {
  constexpr int kPerWord = values_per_word(kFormat);
  constexpr bool kIsInt4 = kFormat == NumberFormat::int4;
  const LowPrecisionPanel panel = given;  // No store can alias a local copy.
  const int64_t row_words = width / kPerWord;
  // A load may reach one vector past the last row.
  alignas(64) Word transposed[kTileColumns * kTileColumns / kPerWord + kLanes];
  alignas(64) Word bytes[kIsInt4 ? kTileColumns * kTileColumns / 4 + 2 * kLanes : 1];
  const Word* const block = panel.data + first / kPerWord * panel.width;
  const int64_t block_words = count / kPerWord;
  if (block_words < row_words || kIsInt4 || kFormat == NumberFormat::float16)
    std::fill_n(transposed, panel.columns * row_words + kLanes, Word{});
  kernels().transpose(reinterpret_cast<float*>(transposed), row_words, as_floats(block), panel.width,
                      block_words, panel.columns);
  if constexpr (kIsInt4) look_up_levels(bytes, transposed, panel.columns * row_words, levels);

  for (int64_t k = 0; k < width; k += kLanes) {
    alignas(64) float scales[kTileColumns];
    for (int64_t j = 0; j < panel.columns; j += kLanes)
      store(k < count ? load_scales<kFormat>(panel, first + k, j) : splat(0), scales + j);
    for (int64_t j = 0; j < panel.columns; ++j) {
      const Word* const row = kIsInt4 ? bytes + 2 * j * row_words : transposed + j * row_words;
      store(load_in_a_row<kFormat>(row, k) * splat(scales[j]), out + j * width + k);
    }
  }
}

[[maybe_unused]] void widen_transposed(float* out, int64_t width, const LowPrecisionPanel& panel,
                                       const Int4Levels& levels, int64_t first, int64_t count) {
  if (panel.format == NumberFormat::float32)
    return widen_columns<NumberFormat::float32>(out, width, panel, levels, first, count);
  with_format(panel.format,
              [&](auto format) { widen_columns<format>(out, width, panel, levels, first, count); });
}

}  // namespace

void add_widening_loops(Kernels& table) {
  table.widen = widen;
  table.multiply_widening = multiply_widening;
  if constexpr (kHasTraining) table.widen_transposed = widen_transposed;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
