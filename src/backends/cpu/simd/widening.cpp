// Products of floats with weights of 16, 8 or 4 bits, which become floats only in registers or in cache.
#include "backends/cpu/simd/tile.h"
#include "base/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// Value `kIndex` of each of the words at `from`.
template <Words kWords, int kIndex>
HWY_INLINE V widened(const float* from) {
  const auto words = hn::BitCast(kI, load(from));
  if constexpr (kWords == Words::bfloat16s) {
    return hn::BitCast(kF, kIndex == 0 ? hn::ShiftLeft<16>(words) : words & splat<int32_t>(-0x10000));
  } else if constexpr (kWords == Words::float16s) {
#if HWY_TARGET == HWY_SSE4 || HWY_TARGET == HWY_EMU128  // Where Highway loses infinities.
    Float16 halves[2 * kLanes];
    float lanes[kLanes];
    std::memcpy(halves, from, sizeof halves);
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = static_cast<float>(halves[2 * i + kIndex]);
    return load(lanes);
#else
    const hn::Rebind<hwy::float16_t, Floats> halves;
    const V low = hn::PromoteTo(kF, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(from)));
    const V high =
        hn::PromoteTo(kF, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(from) + kLanes));
    return kIndex == 0 ? hn::ConcatEven(kF, high, low) : hn::ConcatOdd(kF, high, low);
#endif
  } else {
    constexpr int kBits = 32 / values_in_word(kWords);
#if HWY_TARGET == HWY_AVX3  // A permutation reads only the low four bits of each index.
    if constexpr (kBits == 4) {
      const __m512 values = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1);
      return V{_mm512_permutexvar_ps(hn::ShiftRight<4 * kIndex>(words).raw, values)};
    }
#endif
    return hn::ConvertTo(kF, hn::ShiftRight<32 - kBits>(hn::ShiftLeft<32 - kBits*(kIndex + 1)>(words)));
  }
}

// Of the group that holds row `k`.
HWY_INLINE V group_scale(const NarrowPanel& p, int64_t k, int64_t column) {
  const int64_t group = k / kInt4Group;
  const float* pair = p.group_scales + group / 2 * p.width + column;
  return group % 2 == 0 ? widened<Words::bfloat16s, 0>(pair) : widened<Words::bfloat16s, 1>(pair);
}

HWY_INLINE V column_scale(const NarrowPanel& p, int64_t column) {
  return p.scales && column < p.columns ? load(p.scales + column, p.columns - column) : splat(1);
}

template <Words kWords>
HWY_FLATTEN void widen_as(float* out, const NarrowPanel& panel, int64_t first, int64_t count) {
  constexpr int kEach = values_in_word(kWords);
  const NarrowPanel p = panel;
  const float* words = p.data + first / kEach * p.width;
  for (int64_t k = 0; k < count; k += kEach, words += p.width, out += kEach * p.width) {
    for (int64_t j = 0; j < p.width; j += kLanes) {
      prefetch(reinterpret_cast<uintptr_t>(words + j) + 4096);
      const V scale = kWords == Words::int4s ? group_scale(p, first + k, j) : column_scale(p, j);
      V values[kEach];
      unrolled<kEach>([&](auto i) { values[i] = widened<kWords, i>(words + j) * scale; });
      unrolled<kEach>([&](auto i) { store(values[i], out + i * p.width + j); });
    }
  }
}

// One row keeps two sums for each vector, as four would wait on each other.
template <Words kWords, int kRows, int kVectors>
HWY_FLATTEN void narrow_tile(float* out, const float* a, int64_t lda, const NarrowPanel& p, int64_t depth) {
  constexpr int kEach = values_in_word(kWords);
  constexpr int64_t kWidth = kVectors * kLanes;
  V total[kRows][kVectors];
  unrolled<kRows>([&](auto r) { unrolled<kVectors>([&](auto v) { total[r][v] = splat(0); }); });
  const float* words = p.data;
  const int64_t group = kWords == Words::int4s ? kInt4Group : depth;
  for (int64_t first = 0; first < depth; first += group) {
    V sum[2][kVectors];
    unrolled<2>([&](auto r) { unrolled<kVectors>([&](auto v) { sum[r][v] = splat(0); }); });
    for (int64_t k = first; k < first + group; k += kEach, words += kWidth) {
      for (int64_t j = 0; j < kWidth; j += kLine / 4) prefetch(reinterpret_cast<uintptr_t>(words + j) + 4096);
      unrolled<kEach>([&](auto i) {
        unrolled<kVectors>([&](auto v) {
          const V weight = widened<kWords, i>(words + v * kLanes);
          unrolled<kRows>(
              [&](auto r) { accumulate(sum[kRows == 1 ? i % 2 : r][v], splat(a[r * lda + k + i]), weight); });
        });
      });
    }
    unrolled<kVectors>([&](auto v) {
      const V scale =
          kWords == Words::int4s ? group_scale(p, first, v * kLanes) : column_scale(p, v * kLanes);
      unrolled<kRows>([&](auto r) {
        total[r][v] = hn::MulAdd(kRows == 1 ? sum[0][v] + sum[1][v] : sum[r][v], scale, total[r][v]);
      });
    });
  }
  unrolled<kRows>([&](auto r) {
    unrolled<kVectors>([&](auto v) { store(total[r][v], out + r * kWidth + v * kLanes); });
  });
}

template <class Body>
HWY_INLINE void with_words(Words words, Body body) {
  unrolled<4>([&](auto i) {
    constexpr auto kWords = static_cast<Words>(static_cast<int>(Words::bfloat16s) + i);
    if (words == kWords) body(std::integral_constant<Words, kWords>());
  });
}

void widen(float* out, const NarrowPanel& p, int64_t first, int64_t count) {
  with_words(p.words, [&](auto words) { widen_as<words>(out, p, first, count); });
}

void multiply_narrow(float* out, const float* a, int64_t lda, int64_t rows, const NarrowPanel& p,
                     int64_t depth) {
  with_words(p.words, [&](auto words) {
    unrolled<kMaxVectors>([&](auto v) {
      for (int64_t r = 0; p.width == (v + 1) * kLanes && r < rows; r += 2) {
        const auto tile = r + 1 < rows ? narrow_tile<words, 2, v + 1> : narrow_tile<words, 1, v + 1>;
        tile(out + r * p.width, a + r * lda, lda, p, depth);
      }
    });
  });
}

}  // namespace

void add_widening(Kernels& table) {
  table.widen = widen;
  table.multiply_narrow = multiply_narrow;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
