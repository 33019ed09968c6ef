// Moving between bytes in memory and the 32-bit lanes of a vector.
#pragma once

#include "backends/cpu/simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {

using IntVector = Vector<int32_t>;
// As many bytes as a vector has floats.
inline constexpr hn::Rebind<uint8_t, Floats> kBytes;

// Adding this number to a small float rounds it to the nearest even integer, and leaves that in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

// Loads `count` unsigned bytes, one into each lane.
HWY_INLINE IntVector load_bytes(const uint8_t* from, int64_t count) {
  if (count >= kLanes) return hn::PromoteTo(kI, hn::LoadU(kBytes, from));
#if HWY_TARGET == HWY_AVX3
  return IntVector{_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(hn::FirstN(kF, count).raw, from))};
#else
  uint8_t lanes[kLanes] = {};
  std::copy_n(from, count, lanes);
  return hn::PromoteTo(kI, hn::LoadU(kBytes, lanes));
#endif
}

// Stores the low byte of each of the first `count` lanes.
HWY_INLINE void store_bytes(IntVector v, uint8_t* to, int64_t count) {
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

// Rounds each lane to an integer, of which only the low byte is meaningful.
HWY_INLINE IntVector round_to_low_byte(V x) { return hn::BitCast(kI, x + splat(kRounder)); }

// Clamps as quantization does, where a NaN becomes `low`.
HWY_INLINE V clamp_nan_to_low(V x, V low, V high) {
  return hn::Min(HWY_ARCH_X86 ? hn::Max(x, low) : hn::IfThenElse(x > low, x, low), high);
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
