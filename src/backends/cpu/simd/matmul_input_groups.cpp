// The group matmul: a weight of 4 or 8 bits times an input of bytes, with a scale for each group of values.
//
// A tile sums one group in integer registers, and adds the scaled sums to float totals. The integer
// sums are exact, and the groups are added in order, so every tile gives a row the same result.
#include <bit>

#include "backends/cpu/simd/bytes.h"
#include "backends/cpu/simd/dot_products.h"

#define TAPER_HAS_BYTE_PAIR_PRODUCTS \
  (HWY_TARGET == HWY_SSE4 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3)

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

constexpr hn::ScalableTag<uint8_t> kAllBytes;
using ByteVector = Vector<uint8_t>;

// The words of bytes in a group of one column.
constexpr int kGroupWords = kInt4Group / 4;
// Up to this many rows, the weight is unpacked in registers. With more, it is unpacked once into a buffer.
constexpr int kMaxRowsInRegisters = 8;
constexpr int kBufferedRows = kRegisters == 32 ? kTileRows : 5;
// The groups in that buffer, which stays in L1.
constexpr int64_t kBufferedGroups = 12;

// The kernels differ in a `Dot` type, which has these members:
//   kOffset                   what is added to each value of the weight, to make it unsigned;
//   add(sum, weight, input)   adds the dot product of four bytes to each lane of the sum.

#if TAPER_HAS_BYTE_DOT_PRODUCTS
struct InstructionDot {
  static constexpr int kOffset = TAPER_IS_NEON ? 0 : 128;
  static HWY_INLINE void add(IntVector& sum, IntVector weight, IntVector input) {
    accumulate_words<NumberFormat::int8>(sum, weight, input);
  }
};
#endif

#if TAPER_HAS_BYTE_PAIR_PRODUCTS
// The sum of two neighbouring products saturates at 16 bits, so the unsigned bytes must be at most 128.
HWY_INLINE IntVector dot_of_small_bytes(IntVector unsigned_bytes, IntVector signed_bytes) {
  const auto ones = splat<int16_t>(1).raw;
#if HWY_TARGET == HWY_AVX3
  return IntVector{_mm512_madd_epi16(_mm512_maddubs_epi16(unsigned_bytes.raw, signed_bytes.raw), ones)};
#elif HWY_TARGET == HWY_AVX2
  return IntVector{_mm256_madd_epi16(_mm256_maddubs_epi16(unsigned_bytes.raw, signed_bytes.raw), ones)};
#else
  return IntVector{_mm_madd_epi16(_mm_maddubs_epi16(unsigned_bytes.raw, signed_bytes.raw), ones)};
#endif
}

// Keeps GCC from reordering a group's additions, which would hold more products than there are registers.
HWY_INLINE void add_in_order(IntVector& sum, IntVector term) {
  auto raw = (sum + term).raw;
  asm volatile("" : "+v"(raw));
  sum.raw = raw;
}

// The levels of an int4 weight have seven bits.
struct PlainInt4Dot {
  static constexpr int kOffset = 64;
  static HWY_INLINE void add(IntVector& sum, IntVector weight, IntVector input) {
    add_in_order(sum, dot_of_small_bytes(weight, input));
  }
};

// Moves the weight's signs to the input.
struct PlainInt8Dot {
  static constexpr int kOffset = 0;
  static HWY_INLINE void add(IntVector& sum, IntVector weight, IntVector input) {
    const hn::ScalableTag<int8_t> bytes;
    const auto w = hn::BitCast(bytes, weight);
#if HWY_TARGET == HWY_AVX3
    const IntVector flipped{
      _mm512_mask_sub_epi8(input.raw, _mm512_movepi8_mask(w.raw), hn::Zero(kI).raw, input.raw)};
#elif HWY_TARGET == HWY_AVX2
    const IntVector flipped{_mm256_sign_epi8(input.raw, w.raw)};
#else
    const IntVector flipped{_mm_sign_epi8(input.raw, w.raw)};
#endif
    add_in_order(sum, dot_of_small_bytes(hn::BitCast(kI, hn::Abs(w)), flipped));
  }
};
#else
struct PlainInt8Dot {
  static constexpr int kOffset = 0;
  static HWY_INLINE void add(IntVector& sum, IntVector weight, IntVector input) {
#if TAPER_IS_NEON
    const int8x16_t a = vreinterpretq_s8_s32(weight.raw);
    const int8x16_t b = vreinterpretq_s8_s32(input.raw);
    sum += IntVector(
        vpaddq_s32(vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b))), vpaddlq_s16(vmull_high_s8(a, b))));
#else
    unrolled<4>([&](auto i) {
      sum +=
          hn::ShiftRight<24>(hn::ShiftLeft<8 * i>(weight)) * hn::ShiftRight<24>(hn::ShiftLeft<8 * i>(input));
    });
#endif
  }
};
using PlainInt4Dot = PlainInt8Dot;
#endif

HWY_INLINE IntVector load_words(const Word* from) { return hn::BitCast(kI, load(as_floats(from))); }

// A tile reads the weight through one of three types, which have these members:
//   bytes(group, word, column)   a vector of columns, with four unsigned values in each lane;
//   scales(group, column)        the group's scales for those columns.

// A word of the weight gives two words of bytes: its even values, and then its odd ones.
template <class Dot>
class Int4Panel {
 public:
  static constexpr int kStoredWords = kGroupWords / 2;

  HWY_INLINE Int4Panel(const GroupStrip& strip, int64_t width)
      : words_(strip.b.data), scales_(strip.b.group_scales), width_(width) {
    alignas(16) uint8_t table[16];
    for (int nibble = 0; nibble < 16; ++nibble)
      table[nibble] = static_cast<uint8_t>(int4_level(*strip.levels, nibble) + Dot::kOffset);
    table_ = hn::LoadDup128(kAllBytes, table);
  }

  HWY_INLINE IntVector bytes(int64_t group, int word, int64_t column) const {
    const IntVector both = load_words(words_ + (group * kStoredWords + word / 2) * width_ + column);
    const IntVector nibbles = (word % 2 == 0 ? both : hn::ShiftRight<4>(both)) & splat<int32_t>(0x0F0F0F0F);
    return hn::BitCast(kI, hn::TableLookupBytes(table_, hn::BitCast(kAllBytes, nibbles)));
  }
  HWY_INLINE V scales(int64_t group, int64_t column) const {
    const IntVector pairs = load_words(scales_ + (group >> 1) * width_ + column);
    return hn::BitCast(kF, (group & 1) == 0 ? hn::ShiftLeft<16>(pairs) : pairs & splat<int32_t>(-0x10000));
  }

 private:
  ByteVector table_;
  const Word* words_;
  const Word* scales_;
  int64_t width_;
};

// Its scales are those of whole columns, which wait for the epilogue.
template <class Dot>
class Int8Panel {
 public:
  static constexpr int kStoredWords = kGroupWords;

  HWY_INLINE Int8Panel(const GroupStrip& strip, int64_t width) : words_(strip.b.data), width_(width) {}

  HWY_INLINE IntVector bytes(int64_t group, int word, int64_t column) const {
    const IntVector values = load_words(words_ + (group * kStoredWords + word) * width_ + column);
    return Dot::kOffset == 0 ? values : hn::Xor(values, splat<int32_t>(~0x7F7F7F7F));
  }
  HWY_INLINE V scales(int64_t /*group*/, int64_t /*column*/) const { return splat(1); }

 private:
  const Word* words_;
  int64_t width_;
};

struct UnpackedGroups {
  HWY_INLINE IntVector bytes(int64_t group, int word, int64_t column) const {
    return load(&groups[group].words[word][column]);
  }
  HWY_INLINE V scales(int64_t group, int64_t column) const { return load(&groups[group].scales[column]); }

  struct alignas(kCacheLine) {
    int32_t words[kGroupWords][kTileColumns];
    float scales[kTileColumns];
  } groups[kBufferedGroups];
};

// The totals of a tile, where they lie in L1.
struct StoredTotals {
  HWY_INLINE void add(int row, int vector, V sum, V scale) const {
    float* const total = data + row * kTileColumns + vector * kLanes;
    store(hn::MulAdd(sum, scale, load(total)), total);
  }

  float* data;
};

// The same in registers, for as long as this object lives.
template <int kRows, int kVectors>
class HeldTotals {
 public:
  HWY_INLINE explicit HeldTotals(float* data) : data_(data) {
    TAPER_UNROLLED_FOR (r, kRows) {
      TAPER_UNROLLED_FOR (v, kVectors) totals_[r][v] = load(data + r * kTileColumns + v * kLanes);
    }
  }
  HeldTotals(const HeldTotals&) = delete;
  HeldTotals& operator=(const HeldTotals&) = delete;
  HWY_INLINE ~HeldTotals() { store_rows(totals_, data_, kTileColumns, kLanes); }

  HWY_INLINE void add(int row, int vector, V sum, V scale) { accumulate(totals_[row][vector], sum, scale); }

 private:
  V totals_[kRows][kVectors];
  float* data_;
};

// Adds one group's products to the totals of kRows rows, for kVectors vectors from `column` on. It prefetches
// kLines cache lines from `ahead` on, a few at a time, as a burst of prefetches would stall the arithmetic.
template <class Dot, int kRows, int kVectors, int kLines = 0, class Totals, class Panel>
HWY_INLINE void add_group(Totals&& totals, const InputGroup* a, const Panel& panel, int64_t group,
                          int64_t column, uintptr_t ahead = 0) {
  IntVector sums[kRows][kVectors];
  TAPER_UNROLLED_FOR (r, kRows) {
    TAPER_UNROLLED_FOR (v, kVectors) sums[r][v] = splat<int32_t>(a[r].start);
  }
  TAPER_UNROLLED_FOR (word, kGroupWords) {
    const int first_line = kLines * word / kGroupWords;
    const int lines = kLines * (word + 1) / kGroupWords - first_line;
    TAPER_UNROLLED_FOR (i, lines) prefetch_to_l2(ahead + (first_line + i) * kCacheLine);
    IntVector weights[kVectors];
    TAPER_UNROLLED_FOR (v, kVectors) weights[v] = panel.bytes(group, word, column + v * kLanes);
    TAPER_UNROLLED_FOR (r, kRows) {
      int32_t four = 0;
      std::memcpy(&four, a[r].values + 4 * word, sizeof four);
      const IntVector input = splat<int32_t>(four);
      TAPER_UNROLLED_FOR (v, kVectors) Dot::add(sums[r][v], weights[v], input);
    }
  }
  V scales[kVectors];
  TAPER_UNROLLED_FOR (v, kVectors) scales[v] = panel.scales(group, column + v * kLanes);
  TAPER_UNROLLED_FOR (r, kRows) {
    const V bias = splat(a[r].bias);
    TAPER_UNROLLED_FOR (v, kVectors) totals.add(r, v, hn::BitCast(kF, sums[r][v]) - bias, scales[v]);
  }
}

// The strip is one tile, and the panel is full.
template <class Dot, class Panel, int kRows>
HWY_FLATTEN HWY_NOINLINE void multiply_in_registers(const GroupStrip& strip) {
  constexpr int kVectors = kRows <= 4 ? kTileVectors : kTileVectors / 2;
  constexpr int kLines = Panel::kStoredWords * kVectors * kLanes * sizeof(Word) / kCacheLine;
  constexpr int kScaleBytes = kTileColumns * sizeof(uint16_t);
  const Panel panel(strip, kTileColumns);
  float* const totals = strip.sums;
  const InputGroup* const a = strip.a;
  const bool has_scales = strip.b.group_scales != nullptr;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(strip.b.data) + kReadAhead;
  uintptr_t scales_ahead = reinterpret_cast<uintptr_t>(strip.b.group_scales) + kReadAhead / 4;
  for (int64_t group = 0, groups = strip.groups; group < groups; ++group) {
    for (int i = 0; has_scales && i < kScaleBytes; i += kCacheLine) prefetch_to_l2(scales_ahead + i);
    scales_ahead += kScaleBytes;
#pragma GCC unroll 1
    for (int64_t column = 0; column < kTileColumns; column += kVectors * kLanes) {
      add_group<Dot, kRows, kVectors, kLines>(StoredTotals{totals + column}, a + group * kRows, panel, group,
                                              column, ahead);
      ahead += kLines * kCacheLine;
    }
  }
}

// The tile is two vectors wide. With 32 registers that leaves room for its totals, and is a quarter faster
// than a tile of twice the sums.
constexpr int kBufferedVectors = 2;
constexpr int kPrefetchesInGroup = 4;

template <class Dot>
HWY_FLATTEN HWY_NOINLINE void buffered_tile(float* sums, const InputGroup* a, const UnpackedGroups& buffer,
                                            int64_t groups, int64_t column, Prefetcher& prefetcher) {
  std::conditional_t<kRegisters == 32, HeldTotals<kBufferedRows, kBufferedVectors>, StoredTotals> totals{
    sums + column};
  uintptr_t ahead = prefetcher.next;
  const int64_t step = prefetcher.step;
  for (int64_t group = 0; group < groups; ++group) {
    TAPER_UNROLLED_FOR (i, kPrefetchesInGroup) prefetch_to_l2(ahead + i * step);
    ahead += kPrefetchesInGroup * step;
    add_group<Dot, kBufferedRows, kBufferedVectors>(totals, a + group * kBufferedRows, buffer, group, column);
    // Without this, GCC tries to hold stored totals in registers too.
    asm volatile("" ::: "memory");
  }
  prefetcher.next = ahead;
}

template <class Dot, class Panel>
HWY_FLATTEN HWY_NOINLINE void multiply_buffered(const GroupStrip& strip, int64_t tiles) {
  const int64_t width = strip.b.width;
  const Panel panel(strip, width);
  const int64_t group_bytes = Panel::kStoredWords * width * int64_t{sizeof(Word)};
  const int64_t blocks = (strip.groups + kBufferedGroups - 1) / kBufferedGroups;
  UnpackedGroups buffer;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = strip.groups * block / blocks;
    const int64_t count = strip.groups * (block + 1) / blocks - first;
    for (int64_t i = 0; i < count; ++i) {
      auto& group = buffer.groups[i];
      for (int64_t j = 0; j < kTileColumns; j += kLanes) {
        const int64_t column = std::min(j, width - kLanes);  // A narrow panel repeats its last vector.
        TAPER_UNROLLED_FOR (word, kGroupWords)
          store(panel.bytes(first + i, word, column), &group.words[word][j]);
        store(panel.scales(first + i, column), &group.scales[j]);
      }
    }
    // The next block follows in memory, even if it is the next panel's.
    Prefetcher prefetcher{
      reinterpret_cast<uintptr_t>(strip.b.data) + (first + count) * group_bytes,
      std::min(kCacheLine, group_bytes / (tiles * kPrefetchesInGroup * kTileVectors / kBufferedVectors) + 1)};
    for (int64_t tile = 0; tile < tiles; ++tile) {
      for (int64_t column = 0; column < strip.b.columns; column += kBufferedVectors * kLanes)
        buffered_tile<Dot>(strip.sums + tile * kBufferedRows * kTileColumns,
                           strip.a + (tile * strip.groups + first) * kBufferedRows, buffer, count, column,
                           prefetcher);
    }
  }
}

HWY_FLATTEN void store_totals(const GroupStrip& given) {
  const GroupStrip strip = given;  // No store can alias a local copy.
  const TileEpilogue& epilogue = strip.epilogue;
  const V low = splat(epilogue.clamp ? epilogue.low : -kInfinity);
  const V high = splat(epilogue.clamp ? epilogue.high : kInfinity);
  for (int64_t row = 0; row < strip.rows; ++row) {
    for_vectors(strip.b.columns, [&](int64_t j, int64_t lanes) {
      V x = load(strip.sums + row * kTileColumns + j);
      if (strip.b.column_scales) x *= load(strip.b.column_scales + j, lanes);
      if (epilogue.bias) x += load(epilogue.bias + j, lanes);
      if (epilogue.residual) x += load(epilogue.residual + row * epilogue.residual_stride + j, lanes);
      store(clamp(x, low, high), strip.c + row * strip.ldc + j, lanes);
    });
  }
}

int64_t group_tile_rows(int64_t rows, int64_t width) {
  if (rows > kMaxRowsInRegisters || width != kTileColumns) return kBufferedRows;
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
}

template <class Dot, class Panel>
void multiply_panel(const GroupStrip& strip) {
  const int64_t tiles = (strip.rows + strip.tile_rows - 1) / strip.tile_rows;
  std::fill_n(strip.sums, tiles * strip.tile_rows * kTileColumns, 0.0F);
  if (strip.tile_rows == 1) multiply_in_registers<Dot, Panel, 1>(strip);
  if (strip.tile_rows == 2) multiply_in_registers<Dot, Panel, 2>(strip);
  if (strip.tile_rows == 4) multiply_in_registers<Dot, Panel, 4>(strip);
  if (strip.tile_rows == kMaxRowsInRegisters) multiply_in_registers<Dot, Panel, kMaxRowsInRegisters>(strip);
  if (strip.tile_rows == kBufferedRows) multiply_buffered<Dot, Panel>(strip, tiles);
  store_totals(strip);
}

template <class Int4Dot, class Int8Dot>
void multiply_groups(const GroupStrip& strip) {
  if (strip.b.format == NumberFormat::int4)
    multiply_panel<Int4Dot, Int4Panel<Int4Dot>>(strip);
  else
    multiply_panel<Int8Dot, Int8Panel<Int8Dot>>(strip);
}

constexpr int kGroupVectors = kInt4Group / kLanes;

// Puts each eight values in the order of an int4 word's bytes: the even ones, and then the odd ones.
HWY_INLINE void separate_even_and_odd(V (&x)[kGroupVectors]) {
  if constexpr (kLanes >= 8) {
    static constexpr int32_t kOrder[] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    TAPER_UNROLLED_FOR (v, kGroupVectors) x[v] = hn::TableLookupLanes(x[v], hn::SetTableIndices(kF, kOrder));
  } else {
    TAPER_UNROLLED_FOR (pair, kGroupVectors / 2) {
      const V even = hn::ConcatEven(kF, x[2 * pair + 1], x[2 * pair]);
      x[2 * pair + 1] = hn::ConcatOdd(kF, x[2 * pair + 1], x[2 * pair]);
      x[2 * pair] = even;
    }
  }
}

template <class Int4Dot, class Int8Dot>
HWY_FLATTEN void quantize_groups(InputGroup* out, int64_t stride, const float* in, const float* factors,
                                 int64_t groups, NumberFormat weight) {
  constexpr int kFractionBits = 23;
  constexpr int kExponentBias = 127;
  const bool is_int4 = weight == NumberFormat::int4;
  const int32_t offset = is_int4 ? Int4Dot::kOffset : Int8Dot::kOffset;
  for (int64_t first = 0; first < groups * kInt4Group; first += kInt4Group, out += stride) {
    V x[kGroupVectors];
    IntVector exponents = hn::Zero(kI);
    TAPER_UNROLLED_FOR (v, kGroupVectors) {
      x[v] = load(in + first + v * kLanes);
      if (factors) x[v] *= load(factors + first + v * kLanes);
      exponents = hn::Max(exponents, hn::BitCast(kI, x[v]) & splat<int32_t>(0x7F800000));
    }
    if (is_int4) separate_even_and_odd(x);
    const int largest = (hn::GetLane(hn::MaxOfLanes(kI, exponents)) >> kFractionBits) - kExponentBias;
    const int scale = std::clamp(largest, kMinGroupExponent, kMaxGroupExponent) - kGroupLevelBits;
    const V inverse_scale = splat(std::bit_cast<float>((kExponentBias - scale) << kFractionBits));
    IntVector total = hn::Zero(kI);
    TAPER_UNROLLED_FOR (v, kGroupVectors) {
      const V level = clamp_nan_to_low(x[v] * inverse_scale, splat(-127), splat(127));
      const IntVector rounded = round_to_low_byte(level) - hn::BitCast(kI, splat(kRounder));
      store_bytes(rounded, reinterpret_cast<uint8_t*>(out->values) + v * kLanes, kLanes);
      total += rounded;
    }
    const int32_t bias = std::bit_cast<int32_t>(kRounder) + scale * (1 << kFractionBits);
    out->start = bias - (offset == 0 ? 0 : offset * hn::GetLane(hn::SumOfLanes(kI, total)));
    out->bias =
        largest > kMaxGroupExponent ? std::numeric_limits<float>::quiet_NaN() : std::bit_cast<float>(bias);
  }
}

}  // namespace

void add_group_matmul_loops(Kernels& table) {
  table.group_tile_rows = group_tile_rows;
  table.quantize_groups = quantize_groups<PlainInt4Dot, PlainInt8Dot>;
  table.multiply_groups = multiply_groups<PlainInt4Dot, PlainInt8Dot>;
#if TAPER_HAS_BYTE_DOT_PRODUCTS
  if (table.cpu_features.byte_dots) {
    table.quantize_groups = quantize_groups<InstructionDot, InstructionDot>;
    table.multiply_groups = multiply_groups<InstructionDot, InstructionDot>;
  }
#endif
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
