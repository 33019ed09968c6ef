// Products in which a lane takes a word of each side at once: four bytes, or two bfloat16s. And the
// conversions between bytes and floats.
#include "backends/cpu/simd/tile.h"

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

// Adding this rounds to even, and leaves the integer in the low bits.
constexpr float kRounding = 0x1.8p23F;

// A NaN becomes `low`.
HWY_INLINE V within(V x, V low, V high) {
  return hn::Min(HWY_ARCH_X86 ? hn::Max(x, low) : hn::IfThenElse(x > low, x, low), high);
}

HWY_FLATTEN void quantize(uint8_t* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows,
                          int64_t count, const Quantizer& q) {
  const V inverse = splat(q.inverse);
  const V low = splat(static_cast<float>(q.low - q.zero));
  const V high = splat(static_cast<float>(q.high - q.zero));
  const I zero = splat<int32_t>(q.zero);
  for (; rows > 0; --rows, out += ldo, in += ldi) {
    for_vectors(count, [&](int64_t i, int64_t n) {
      store_bytes(hn::BitCast(kI, within(load(in + i, n) * inverse, low, high) + splat(kRounding)) + zero,
                  out + i, n);
    });
  }
}

HWY_FLATTEN std::array<float, 2> range(const float* in, int64_t count) {
  V low = splat(0);
  V high = splat(0);
  V poison = splat(0);
  for_vectors(count, [&](int64_t i, int64_t n) {
    const V x = load(in + i, n);
    low = hn::Min(low, x);
    high = hn::Max(high, x);
    poison = hn::Or(poison, x * splat(0));
  });
  const float nan_or_zero = sum_of(poison);
  return {hn::GetLane(hn::MinOfLanes(kF, low)) + nan_or_zero,
          hn::GetLane(hn::MaxOfLanes(kF, high)) + nan_or_zero};
}

#if HWY_TARGET == HWY_AVX3
// The two, one after the other, as bfloat16.
HWY_INLINE V rounded(V first, V second) {
  __m512 both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first.raw), "v"(second.raw));
  return V{both};
}

HWY_FLATTEN void round_to_pairs(float* out, const float* in, int64_t count) {
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const V second = count - i > kLanes ? load(in + i + kLanes, count - i - kLanes) : splat(0);
    store(rounded(load(in + i, count - i), second), out + i / 2, (count - i + 1) / 2);
  }
}

HWY_FLATTEN void pair_rows(float* out, const float* first, const float* second, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const V a = load(first + i);
    const V b = second ? load(second + i) : splat(0);
    const V low = hn::InterleaveLower(kF, a, b);
    const V high = hn::InterleaveUpper(kF, a, b);
    const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    store(
        V{_mm512_castsi512_ps(_mm512_permutexvar_epi64(order, _mm512_castps_si512(rounded(low, high).raw)))},
        out + i);
  }
}
#endif

HWY_FLATTEN void dequantize(float* out, const uint8_t* in, int64_t count, float scale, int32_t zero) {
  for_vectors(count, [&](int64_t i, int64_t n) {
    store(hn::ConvertTo(kF, load_bytes(in + i, n) - splat<int32_t>(zero)) * splat(scale), out + i, n);
  });
}

// A row of a full panel, from floats that lie between 0 and 255.
HWY_INLINE void store_row_of_bytes(const V (&x)[kMaxVectors], uint8_t* to) {
#if HWY_TARGET == HWY_AVX3
  const auto shorts = [&](int v) {
    return _mm512_packs_epi32(_mm512_cvtps_epi32(x[v].raw), _mm512_cvtps_epi32(x[v + 1].raw));
  };
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  _mm512_storeu_si512(to, _mm512_permutexvar_epi32(order, _mm512_packus_epi16(shorts(0), shorts(2))));
#else
  unrolled<kMaxVectors>(
      [&](auto v) { store_bytes(hn::BitCast(kI, x[v] + splat(kRounding)), to + v * kLanes, kLanes); });
#endif
}

// Takes a tile's sums from L1 to their place. Doing that in registers would repeat it in every tile's code.
// Where the results are bytes, their scale and zero point are folded into its constants.
class Finisher {
 public:
  HWY_FLATTEN Finisher(const Strip& s, int32_t shift) : s_(s), shift_(shift) {
    const IntegerTail& t = s.integers;
    const Quantizer q = t.out ? t.quantizer : Quantizer();
    const auto zero = static_cast<float>(q.zero);
    const bool has_one_scale = t.column_sums && !t.by_row;
    inverse_ = q.inverse;
    residual_scale_ = t.residual_scale * q.inverse;
    low_ = s.tail.clamp ? s.tail.low : -kInfinity;
    high_ = s.tail.clamp ? s.tail.high : kInfinity;
    for (float* limit : {&low_, &high_}) {
      if (t.out)
        *limit = std::clamp(*limit * q.inverse + zero, static_cast<float>(q.low), static_cast<float>(q.high));
    }
    unrolled<kMaxVectors>([&](auto v) {
      scales_[v] = biases_[v] = splat(0);
      offsets_[v] = hn::Zero(kI);
    });
    for_vectors(s.columns, [&](int64_t j, int64_t n) {
      const int64_t v = j / kLanes;
      scales_[v] = (s.scales ? load(s.scales + j, n) : splat(1)) *
                   splat(has_one_scale ? *t.scales * q.inverse : q.inverse);
      biases_[v] =
          hn::MulAdd(s.tail.bias ? load(s.tail.bias + j, n) : splat(0), splat(q.inverse), splat(zero));
      if (t.column_sums)
        offsets_[v] = hn::BitCast(kI, load(reinterpret_cast<const float*>(t.column_sums) + j, n));
      if (has_one_scale) offsets_[v] = offsets_[v] * splat<int32_t>(*t.zeros - shift);
    });
  }

  // `kBytesToBytes` says that one scale takes bytes to bytes, as through most of a convolutional network.
  template <bool kWhole, bool kBytesToBytes>
  HWY_FLATTEN HWY_NOINLINE void run(int64_t first, int64_t rows, const float* sums) const {
    const IntegerTail t = s_.integers;
    const Tail tail = s_.tail;
    const int64_t columns = kWhole ? kWidth : s_.columns;
    const V low = splat(low_);
    const V high = splat(high_);
    const auto each = [&](auto body) {
      unrolled<kMaxVectors>([&](auto v) {
        if (v * kLanes < columns) body(v, columns - v * kLanes);
      });
    };
    // Copies, which a store of bytes cannot change.
    V scales[kMaxVectors];
    V biases[kMaxVectors];
    I offsets[kMaxVectors];
    unrolled<kMaxVectors>([&](auto v) {
      scales[v] = scales_[v];
      biases[v] = biases_[v];
      offsets[v] = offsets_[v];
    });
    const V residual_scale = splat(residual_scale_);
    for (int64_t r = first; r < first + rows; ++r, sums += kWidth) {
      V x[kMaxVectors];
      unrolled<kMaxVectors>(
          [&](auto v) { x[v] = v * kLanes < columns ? load(sums + v * kLanes) : splat(0); });
      if (!kBytesToBytes && t.by_row) {
        const I zero = splat<int32_t>(t.zeros[r] - shift_);
        each([&](auto v, int64_t) {
          x[v] = hn::ConvertTo(kF, hn::BitCast(kI, x[v]) - offsets[v] * zero) * splat(t.scales[r]);
        });
      } else if (kBytesToBytes || t.column_sums) {
        each([&](auto v, int64_t) { x[v] = hn::ConvertTo(kF, hn::BitCast(kI, x[v]) - offsets[v]); });
      }
      each([&](auto v, int64_t) { x[v] = hn::MulAdd(x[v], scales[v], biases[v]); });
      if (t.residual) {
        each([&](auto v, int64_t n) {
          const I level =
              load_bytes(t.residual + r * t.ldr + v * kLanes, n) - splat<int32_t>(t.residual_zero);
          x[v] = hn::MulAdd(hn::ConvertTo(kF, level), residual_scale, x[v]);
        });
      }
      if (!kBytesToBytes && tail.residual)
        each([&](auto v, int64_t n) {
          x[v] = hn::MulAdd(load(tail.residual + r * tail.ldr + v * kLanes, n), splat(inverse_), x[v]);
        });
      if (!kBytesToBytes && !t.out) {
        each([&](auto v, int64_t n) { store(clamp(x[v], low, high), s_.c + r * s_.ldc + v * kLanes, n); });
        continue;
      }
      each([&](auto v, int64_t) { x[v] = within(x[v], low, high); });
      if constexpr (kWhole)
        store_row_of_bytes(x, t.out + r * t.ldo);
      else
        each([&](auto v, int64_t n) {
          store_bytes(hn::BitCast(kI, x[v] + splat(kRounding)), t.out + r * t.ldo + v * kLanes, n);
        });
    }
  }

 private:
  V scales_[kMaxVectors], biases_[kMaxVectors];
  I offsets_[kMaxVectors];
  const Strip& s_;
  int32_t shift_;
  float inverse_, residual_scale_, low_, high_;
};

using DotTile = void (*)(const Strip&, int64_t, Prefetcher&, float*, int64_t);

template <class Dot, int... kIndex>
constexpr std::array<DotTile, sizeof...(kIndex)> dot_table(std::integer_sequence<int, kIndex...> /*unused*/) {
  return {dot_tile<Dot, kIndex % Dot::kRows + 1, kIndex / Dot::kRows + 1>...};
}

template <class Dot>
HWY_FLATTEN void multiply_words(const Strip& s) {
  static constexpr auto kTiles = dot_table<Dot>(std::make_integer_sequence<int, Dot::kRows * kMaxVectors>());
  const DotTile* by_rows = &kTiles[(s.columns - 1) / kLanes * Dot::kRows];
  const IntegerTail& t = s.integers;
  if (s.has_more) {
    return for_tiles<Dot::kRows>(s, [&](int64_t row, int64_t rows, Prefetcher& prefetcher) {
      by_rows[rows - 1](s, row, prefetcher, s.c + row * s.ldc, s.ldc);
    });
  }
  const Finisher finisher(s, Dot::kShift);
  const auto finish = s.columns != kWidth                      ? &Finisher::run<false, false>
                      : t.out && !t.by_row && !s.tail.residual ? &Finisher::run<true, true>
                                                               : &Finisher::run<true, false>;
  for_tiles<Dot::kRows>(s, [&](int64_t row, int64_t rows, Prefetcher& prefetcher) {
    const auto fetch = [&]<class T>(const T* first, int64_t stride) {
      for (int64_t r = row; first && r < row + rows; ++r)
        unrolled<(kWidth * sizeof(T) + kLine - 1) / kLine>(
            [&](auto i) { __builtin_prefetch(first + r * stride + i * kLine / sizeof(T)); });
    };
    t.out ? fetch(t.out, t.ldo) : fetch(s.c, s.ldc);
    fetch(t.residual, t.ldr);
    fetch(s.tail.residual, s.tail.ldr);
    alignas(64) float sums[Dot::kRows * kWidth];
    by_rows[rows - 1](s, row, prefetcher, sums, kWidth);
    (finisher.*finish)(row, rows, sums);
  });
}

}  // namespace

void add_dot_tiles(Kernels& table, const DotProducts& has) {
  table.multiply_quads = has.bytes ? multiply_words<DotQuads> : multiply_words<PlainQuads>;
#if HWY_TARGET == HWY_AVX3
  if (has.bfloat16) {
    table.multiply_pairs = multiply_words<X86Dot<Words::bfloat16_pairs>>;
    table.round_to_pairs = round_to_pairs;
    table.pair_rows = pair_rows;
  }
#endif
  table.quantize = quantize;
  table.range = range;
  table.dequantize = dequantize;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
