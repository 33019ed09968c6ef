// Products in which a lane takes a word of each side at once: four bytes, or two bfloat16s. And the
// conversions between bytes and floats.
#include "cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

using I = Vector<int32_t>;
constexpr hn::Rebind<uint8_t, Floats> kBytes;
constexpr int64_t kWidth = kMaxVectors * kLanes;

// Each of these readies a vector of B and a broadcast word of A, and adds their products to a sum. `kShift`
// is what it takes from each unsigned byte of A.

#if HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_EMU128
template <bool kHasDot>
struct NeonQuads {
  static constexpr int kRows = kMaxRows, kShift = 128;
  static HWY_INLINE int8x16_t right(I b) { return vreinterpretq_s8_s32(b.raw); }
  static HWY_INLINE int8x16_t left(I a) { return veorq_s8(right(a), vdupq_n_s8(-128)); }
  static HWY_INLINE void add(I& sum, int8x16_t a, int8x16_t b) {
    int32x4_t raw = sum.raw;
    if constexpr (kHasDot) {
      asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(raw) : "w"(a), "w"(b));
    } else {
      raw = vaddq_s32(raw, vpaddq_s32(vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b))),
                                      vpaddlq_s16(vmull_high_s8(a, b))));
    }
    sum = I(raw);
  }
};
using PlainQuads = NeonQuads<false>;
using DotQuads = NeonQuads<true>;
#else
// Even and odd bytes are multiplied apart, as 16-bit numbers. The one instruction that multiplies bytes would
// saturate on two products of 255 and 127.
struct PlainQuads {
  static constexpr int kRows = 4, kShift = 0;
  using Shorts = Vector<int16_t>;
  struct Halves {
    Shorts even, odd;
  };
  static HWY_INLINE Halves right(I b) {
    const Shorts both = hn::BitCast(hn::ScalableTag<int16_t>(), b);
    return {hn::ShiftRight<8>(hn::ShiftLeft<8>(both)), hn::ShiftRight<8>(both)};
  }
  static HWY_INLINE Halves left(I a) {
    const hn::ScalableTag<int16_t> shorts;
    const auto both = hn::BitCast(hn::ScalableTag<uint16_t>(), a);
    return {hn::BitCast(shorts, both & splat<uint16_t>(0xFF)), hn::BitCast(shorts, hn::ShiftRight<8>(both))};
  }
  static HWY_INLINE I multiply_pairs(Shorts a, Shorts b) {
    I other = hn::Zero(kI);
    const I sum = hn::ReorderWidenMulAccumulate(kI, a, b, hn::Zero(kI), other);
    return hn::RearrangeToOddPlusEven(sum, other);
  }
  static HWY_INLINE void add(I& sum, const Halves& a, const Halves& b) {
    sum += multiply_pairs(a.even, b.even) + multiply_pairs(a.odd, b.odd);
  }
};
#endif

// As assembly, these need no target of their own, and keep each sum in its register.
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
template <Words kWords>
struct X86Dot {
  static constexpr int kRows = kMaxRows, kShift = 0;
  static HWY_INLINE I right(I b) { return b; }
  static HWY_INLINE I left(I a) { return a; }
  static HWY_INLINE void add(I& sum, I a, I b) {
    auto raw = sum.raw;
    if constexpr (kWords == Words::bfloat16_pairs)
      asm volatile("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    else if constexpr (kLanes == 16)
      asm volatile("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    else
      asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(raw) : "x"(a.raw), "x"(b.raw));
    sum.raw = raw;
  }
};
using DotQuads = X86Dot<Words::byte_quads>;
#elif !HWY_ARCH_ARM_A64 || HWY_TARGET == HWY_EMU128
using DotQuads = PlainQuads;
#endif

// It stores its sums as they are, in whole vectors.
template <class Dot, int kRows, int kVectors>
HWY_FLATTEN HWY_NOINLINE void dot_tile(const Strip& s, int64_t row, Prefetcher& prefetcher, float* out,
                                       int64_t ldo) {
  I sum[kRows][kVectors];
  const auto each = [&](auto body) {
    unrolled<kRows>([&](auto r) { unrolled<kVectors>([&](auto v) { body(r, v); }); });
  };
  each([&](auto r, auto v) { sum[r][v] = hn::Zero(kI); });
  if (s.partial)
    each([&](auto r, auto v) {
      sum[r][v] = hn::BitCast(kI, load(s.partial + (row + r) * s.ldp + v * kLanes));
    });
  const float* start[kRows];
  unrolled<kRows>(
      [&](auto r) { start[r] = s.a + (s.row_offsets ? s.row_offsets[row + r] : (row + r) * s.lda); });
  const float* b = s.b;
  const int64_t ldb = s.ldb;
  for_depth<kVectors>(s, prefetcher, [&](int64_t k) {
    decltype(Dot::right(I())) weights[kVectors];
    unrolled<kVectors>([&](auto v) { weights[v] = Dot::right(hn::BitCast(kI, load(b + v * kLanes))); });
    b += ldb;
    unrolled<kRows>([&](auto r) {
      int32_t word = 0;
      std::memcpy(&word, start[r] + k, sizeof word);
      const auto value = Dot::left(splat<int32_t>(word));
      unrolled<kVectors>([&](auto v) { Dot::add(sum[r][v], value, weights[v]); });
    });
  });
  each([&](auto r, auto v) { store(hn::BitCast(kF, sum[r][v]), out + r * ldo + v * kLanes); });
}

HWY_INLINE I load_bytes(const uint8_t* from, int64_t count) {
  if (count >= kLanes) return hn::PromoteTo(kI, hn::LoadU(kBytes, from));
#if HWY_TARGET == HWY_AVX3
  return I{_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(hn::FirstN(kF, count).raw, from))};
#else
  uint8_t lanes[kLanes] = {};
  std::copy_n(from, count, lanes);
  return hn::PromoteTo(kI, hn::LoadU(kBytes, lanes));
#endif
}

// The low byte of each lane.
HWY_INLINE void store_bytes(I v, uint8_t* to, int64_t count) {
#if HWY_TARGET == HWY_AVX3
  const __m128i bytes = _mm512_cvtepi32_epi8(v.raw);
  if (count >= kLanes) return _mm_storeu_si128(reinterpret_cast<__m128i*>(to), bytes);
  _mm_mask_storeu_epi8(to, hn::FirstN(kF, count).raw, bytes);
#else
  const auto bytes = hn::TruncateTo(kBytes, hn::BitCast(hn::ScalableTag<uint32_t>(), v));
  if (count >= kLanes) return hn::StoreU(bytes, kBytes, to);
  uint8_t lanes[kLanes];
  hn::StoreU(bytes, kBytes, lanes);
  std::copy_n(lanes, count, to);
#endif
}

// Adding 1.5 * 2^23 rounds to even, and leaves the integer in the low bits.
struct Rounder {
  HWY_INLINE explicit Rounder(const Quantizer& q)
      : inverse(splat(q.inverse)),
        low(splat(static_cast<float>(q.low - q.zero))),
        high(splat(static_cast<float>(q.high - q.zero))),
        zero(splat<int32_t>(q.zero)) {}
  HWY_INLINE I operator()(V x) const {
    x *= inverse;
    const V above = HWY_ARCH_X86 ? hn::Max(x, low) : hn::IfThenElse(x > low, x, low);  // Which a NaN is not.
    return hn::BitCast(kI, hn::Min(above, high) + splat(0x1.8p23F)) + zero;
  }
  V inverse, low, high;
  I zero;
};

HWY_FLATTEN void quantize(uint8_t* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows,
                          int64_t count, const Quantizer& quantizer) {
  const Rounder round(quantizer);
  for (; rows > 0; --rows, out += ldo, in += ldi)
    for_vectors(count, [&](int64_t i, int64_t n) { store_bytes(round(load(in + i, n)), out + i, n); });
}

HWY_FLATTEN void dequantize(float* out, const uint8_t* in, int64_t count, float scale, int32_t zero) {
  for_vectors(count, [&](int64_t i, int64_t n) {
    store(hn::ConvertTo(kF, load_bytes(in + i, n) - splat<int32_t>(zero)) * splat(scale), out + i, n);
  });
}

enum class Sums : uint8_t { floats, integers, integers_by_row };

// Takes a tile's sums from L1 to their place. Doing that in registers would repeat it in every tile's code.
template <Sums kSums, bool kToBytes>
HWY_FLATTEN void finish(const Strip& s, int64_t row, int64_t rows, const float* sums, int32_t shift) {
  const IntegerTail t = s.integers;
  const Tail tail = s.tail;
  const Rounder round(t.quantizer);
  const V low = splat(tail.low);
  const V high = splat(tail.high);
  const V residual_scale = splat(t.residual_scale);
  const I residual_zero = splat<int32_t>(t.residual_zero);
  float* const c = s.c;
  const int64_t ldc = s.ldc;
  for_vectors(s.columns, [&](int64_t j, int64_t n) {
    V scale = s.scales ? load(s.scales + j, n) : splat(1);
    const V bias = tail.bias ? load(tail.bias + j, n) : splat(0);
    I offset = hn::Zero(kI);
    if constexpr (kSums != Sums::floats)
      offset = hn::BitCast(kI, load(reinterpret_cast<const float*>(t.column_sums) + j, n));
    if constexpr (kSums == Sums::integers)
      scale *= splat(*t.scales), offset = offset * splat<int32_t>(*t.zeros - shift);
    for (int64_t r = row; r < row + rows; ++r) {
      V x = load(sums + (r - row) * kWidth + j);
      if constexpr (kSums == Sums::integers) x = hn::ConvertTo(kF, hn::BitCast(kI, x) - offset);
      if constexpr (kSums == Sums::integers_by_row)
        x = hn::ConvertTo(kF, hn::BitCast(kI, x) - offset * splat<int32_t>(t.zeros[r] - shift)) *
            splat(t.scales[r]);
      x = hn::MulAdd(x, scale, bias);
      if (t.residual)
        x = hn::MulAdd(hn::ConvertTo(kF, load_bytes(t.residual + r * t.ldr + j, n) - residual_zero),
                       residual_scale, x);
      if (tail.residual) x += load(tail.residual + r * tail.ldr + j, n);
      if (tail.clamp) x = clamp(x, low, high);
      if constexpr (kToBytes)
        store_bytes(round(x), t.out + r * t.ldo + j, n);
      else
        store(x, c + r * ldc + j, n);
    }
  });
}

using DotTile = void (*)(const Strip&, int64_t, Prefetcher&, float*, int64_t);

template <class Dot, int... kIndex>
constexpr std::array<DotTile, sizeof...(kIndex)> dot_table(std::integer_sequence<int, kIndex...> /*unused*/) {
  return {dot_tile<Dot, kIndex % Dot::kRows + 1, kIndex / Dot::kRows + 1>...};
}

template <class Dot>
void multiply_words(const Strip& s) {
  static constexpr auto kTiles = dot_table<Dot>(std::make_integer_sequence<int, Dot::kRows * kMaxVectors>());
  const DotTile* by_rows = &kTiles[(s.columns - 1) / kLanes * Dot::kRows];
  const IntegerTail& t = s.integers;
  const auto last = !t.column_sums ? finish<Sums::floats, false>
                    : t.by_row
                        ? (t.out ? finish<Sums::integers_by_row, true> : finish<Sums::integers_by_row, false>)
                        : (t.out ? finish<Sums::integers, true> : finish<Sums::integers, false>);
  for_tiles<Dot::kRows>(s, [&](int64_t row, int64_t rows, Prefetcher& prefetcher) {
    if (s.has_more) return by_rows[rows - 1](s, row, prefetcher, s.c + row * s.ldc, s.ldc);
    for (int64_t r = row; r < row + rows; ++r) {
      if (t.out) __builtin_prefetch(t.out + r * t.ldo);
      if (t.residual) __builtin_prefetch(t.residual + r * t.ldr);
      for (int64_t j = 0; j < s.columns; j += kLine / 4) {
        if (!t.out) __builtin_prefetch(s.c + r * s.ldc + j);
        if (s.tail.residual) __builtin_prefetch(s.tail.residual + r * s.tail.ldr + j);
      }
    }
    alignas(64) float sums[Dot::kRows * kWidth];
    by_rows[rows - 1](s, row, prefetcher, sums, kWidth);
    last(s, row, rows, sums, Dot::kShift);
  });
}

}  // namespace

void add_dot_tiles(Kernels& table, const DotProducts& has) {
  table.multiply_quads = has.bytes ? multiply_words<DotQuads> : multiply_words<PlainQuads>;
#if HWY_TARGET == HWY_AVX3
  if (has.bfloat16) table.multiply_pairs = multiply_words<X86Dot<Words::bfloat16_pairs>>;
#endif
  table.quantize = quantize;
  table.dequantize = dequantize;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
