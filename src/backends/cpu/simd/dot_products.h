// The instructions that add the dot product of a word of A and a word of B to each lane of a sum.
#pragma once

#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {

// `kFormat` is that of B. Bytes of A are unsigned on x86, and signed on Arm. The vectors hold only bits,
// whatever their type. As assembly, the instructions need no compiler target of their own, and each sum stays
// in its register.
template <NumberFormat kFormat, class X>
HWY_INLINE void accumulate_words(X& sum, X a, X b) {
  if constexpr (kFormat == NumberFormat::float32) {
    accumulate(sum, a, b);
  } else {
    auto raw = sum.raw;
    // NOLINTBEGIN(bugprone-branch-clone): the check does not compare the instructions.
#if TAPER_IS_NEON
    if constexpr (kFormat == NumberFormat::bfloat16)
      asm(".arch armv8.6-a\n bfdot %0.4s, %1.8h, %2.8h" : "+w"(raw) : "w"(a.raw), "w"(b.raw));
    else
      asm(".arch armv8.6-a\n sdot %0.4s, %1.16b, %2.16b" : "+w"(raw) : "w"(a.raw), "w"(b.raw));
#else
    if constexpr (kFormat == NumberFormat::bfloat16)
      asm volatile("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    else if constexpr (kLanes == 16)
      asm volatile("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    else
      asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(raw) : "x"(a.raw), "x"(b.raw));
#endif
    // NOLINTEND(bugprone-branch-clone)
    sum.raw = raw;
  }
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
