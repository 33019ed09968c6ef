// Conversions between float32 and the low-precision types: bytes and bfloat16.
#include "backends/cpu/simd/bytes.h"
#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

HWY_FLATTEN void quantize(uint8_t* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows,
                          int64_t count, const Quantizer& quantizer) {
  const V inverse_scale = splat(quantizer.inverse_scale);
  const V low = splat(static_cast<float>(quantizer.low - quantizer.zero));
  const V high = splat(static_cast<float>(quantizer.high - quantizer.zero));
  const IntVector zero = splat<int32_t>(quantizer.zero);
  for (; rows > 0; --rows, out += ldo, in += ldi) {
    for_vectors(count, [&](int64_t i, int64_t lanes) {
      const V level = clamp_nan_to_low(load(in + i, lanes) * inverse_scale, low, high);
      store_bytes(round_to_low_byte(level) + zero, out + i, lanes);
    });
  }
}

HWY_FLATTEN void dequantize(float* out, const uint8_t* in, int64_t count, float scale, int32_t zero) {
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    const IntVector level = load_bytes(in + i, lanes) - splat<int32_t>(zero);
    store(hn::ConvertTo(kF, level) * splat(scale), out + i, lanes);
  });
}

HWY_FLATTEN std::array<float, 2> range(const float* in, int64_t count) {
  V low = splat(0);
  V high = splat(0);
  V poison = splat(0);  // x * 0 is NaN if x is not finite.
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    const V x = load(in + i, lanes);
    low = hn::Min(low, x);
    high = hn::Max(high, x);
    poison = hn::Or(poison, x * splat(0));
  });
  const float nan_or_zero = sum_of(poison);
  return {hn::GetLane(hn::MinOfLanes(kF, low)) + nan_or_zero,
          hn::GetLane(hn::MaxOfLanes(kF, high)) + nan_or_zero};
}

// Rounds to the nearest even value with integer arithmetic, which keeps subnormal values.
int64_t to_bfloat16(uint16_t* out, const float* in, int64_t count) {
  const hn::RebindToUnsigned<Floats> words;
  const hn::Rebind<uint16_t, Floats> halves;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const V x = load(in + i);
    // Rounding could carry another NaN's bits into infinity.
    const V with_quiet_nans = hn::IfThenElse(hn::IsNaN(x), splat(std::numeric_limits<float>::quiet_NaN()), x);
    const auto bits = hn::BitCast(words, with_quiet_nans);
    const auto is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    const auto rounded = hn::ShiftRight<16>(bits + is_odd + hn::Set(words, 0x7FFF));
    hn::StoreU(hn::DemoteTo(halves, hn::BitCast(kI, rounded)), halves, out + i);
  }
  return i;
}

#if TAPER_HAS_BFLOAT16_DOT_PRODUCTS
// Returns the values of both vectors as bfloat16, one vector after the other. As assembly, the instruction
// needs no compiler target of its own.
HWY_INLINE V round_two_vectors(V first, V second) {
  V both;
#if TAPER_IS_NEON
  asm(".arch armv8.6-a\n bfcvtn %0.4h, %1.4s\n bfcvtn2 %0.8h, %2.4s"
      : "=&w"(both.raw)
      : "w"(first.raw), "w"(second.raw));
#else
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both.raw) : "v"(first.raw), "v"(second.raw));
#endif
  return both;
}

HWY_FLATTEN void round_to_bfloat16(Word* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows,
                                   int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, out += ldo, in += ldi) {
    auto* const words = reinterpret_cast<float*>(out);
    int64_t i = 0;
    for (; i + 2 * kLanes <= columns; i += 2 * kLanes)
      store(round_two_vectors(load(in + i), load(in + i + kLanes)), words + i / 2);
    const int64_t rest = columns - i;
    if (rest == 0) continue;
    const V second = rest > kLanes ? load(in + i + kLanes, rest - kLanes) : splat(0);
    store(round_two_vectors(load(in + i, rest), second), words + i / 2, (rest + 1) / 2);
  }
}

HWY_FLATTEN void interleave_as_bfloat16(Word* out, const float* first, const float* second, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const V a = load(first + i);
    const V b = second ? load(second + i) : splat(0);
    const V pairs = round_two_vectors(hn::InterleaveLower(kF, a, b), hn::InterleaveUpper(kF, a, b));
#if TAPER_IS_NEON
    store(pairs, reinterpret_cast<float*>(out + i));
#else
    // Interleaving works within 128-bit blocks, so the columns must be put back in order.
    const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    _mm512_storeu_si512(out + i, _mm512_permutexvar_epi64(order, _mm512_castps_si512(pairs.raw)));
#endif
  }
}
#endif

}  // namespace

void add_quantization_loops(Kernels& table) {
  table.quantize = quantize;
  table.dequantize = dequantize;
  table.range = range;
  table.to_bfloat16 = to_bfloat16;
#if TAPER_HAS_BFLOAT16_DOT_PRODUCTS
  if (table.cpu_features.bfloat16_dots) {
    table.round_to_bfloat16 = round_to_bfloat16;
    table.interleave_as_bfloat16 = interleave_as_bfloat16;
  }
#endif
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
