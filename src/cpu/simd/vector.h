// The vector type of one instruction set. The build names the set in TAPER_ISA and gives Highway its
// target; no -m flag is used, so shared inline functions never hold instructions that a CPU may lack.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <utility>

#include "cpu/kernels.h"

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Ints = hn::RebindToSigned<Floats>;
using V = hn::Vec<Floats>;

inline constexpr Floats kF;
inline constexpr Ints kI;
inline constexpr int64_t kLanes = hn::MaxLanes(kF);
inline constexpr int kRegisters = kLanes == 16 || HWY_ARCH_ARM_A64 ? 32 : 16;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE V splat(float x) { return hn::Set(kF, x); }
HWY_INLINE V load(const float* from) { return hn::LoadU(kF, from); }
HWY_INLINE void store(V v, float* to) { hn::StoreU(v, kF, to); }

// These touch only the first `count` lanes in memory; the other lanes load as 0.
HWY_INLINE V load(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
#if HWY_MEM_OPS_MIGHT_FAULT && HWY_TARGET != HWY_AVX2
  float lanes[kLanes] = {};
  std::copy_n(from, count, lanes);
  return load(lanes);
#else
  return hn::MaskedLoad(hn::FirstN(kF, count), kF, from);
#endif
}

HWY_INLINE void store(V v, float* to, int64_t count) {
  if (count >= kLanes) return store(v, to);
#if HWY_TARGET == HWY_AVX2
  _mm256_maskstore_ps(to, _mm256_castps_si256(hn::FirstN(kF, count).raw), v.raw);
#elif HWY_MEM_OPS_MIGHT_FAULT
  float lanes[kLanes];
  store(v, lanes);
  std::copy_n(lanes, count, to);
#else
  hn::BlendedStore(v, hn::FirstN(kF, count), kF, to);
#endif
}

// `v` in the first `count` lanes and `rest` in the others.
HWY_INLINE V first(V v, int64_t count, float rest) {
  return count >= kLanes ? v : hn::IfThenElse(hn::FirstN(kF, count), v, splat(rest));
}

// Calls body(index, lanes) over [0, count). All calls but the last have the constant kLanes.
template <class Body>
HWY_INLINE void for_vectors(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

// Calls body(0) to body(kCount - 1). Each index is a constant from the start, if `body` takes it as `auto`,
// and only then does GCC keep an array that it indexes in registers.
template <int kCount, class Body>
HWY_INLINE void unrolled(Body body) {
  if constexpr (kCount > 0) {
    unrolled<kCount - 1>(body);
    body(std::integral_constant<int, kCount - 1>());
  }
}

// Stores value(index, lanes) over [0, count), several vectors at a time. A polynomial is one long chain, and
// cores do not look far enough ahead to overlap those of a plain loop.
template <class Value>
HWY_INLINE void store_all(float* out, int64_t count, Value value) {
  constexpr int kGroup = kRegisters / 8;
  int64_t i = 0;
  for (; i + kGroup * kLanes <= count; i += kGroup * kLanes) {
    V results[kGroup];
    unrolled<kGroup>([&](auto g) { results[g] = value(i + g * kLanes, kLanes); });
    unrolled<kGroup>([&](auto g) { store(results[g], out + i + g * kLanes); });
  }
  for_vectors(count - i, [&](int64_t j, int64_t n) { store(value(i + j, n), out + i + j, n); });
}

// sum += a * b, in the order written and with the sum in one register. Left to itself, GCC moves a full
// tile's sums between registers and spills some, which costs a quarter of the speed.
HWY_INLINE void accumulate(V& sum, V a, V b) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto raw = sum.raw;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  sum.raw = raw;
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

HWY_INLINE float sum_of(V v) { return hn::GetLane(hn::SumOfLanes(kF, v)); }

// Unlike Highway's Min and Max, these keep a NaN in `x`.
#if HWY_ARCH_X86  // Whose instructions give their second operand when either is NaN.
HWY_INLINE V at_least(V x, V low) { return hn::Max(low, x); }
HWY_INLINE V at_most(V x, V high) { return hn::Min(high, x); }
#else
HWY_INLINE V at_least(V x, V low) { return hn::IfThenElse(x < low, low, x); }
HWY_INLINE V at_most(V x, V high) { return hn::IfThenElse(x > high, high, x); }
#endif
HWY_INLINE V clamp(V x, V low, V high) { return at_most(at_least(x, low), high); }
// And these a NaN in either.
HWY_INLINE V maximum(V a, V b) { return hn::IfThenElse(hn::IsNaN(b), b, at_least(a, b)); }
HWY_INLINE V minimum(V a, V b) { return hn::IfThenElse(hn::IsNaN(b), b, at_most(a, b)); }

// Each file of this folder fills its part of the table.
void add_tiles(Kernels& table);
void add_rows(Kernels& table);
void add_filters(Kernels& table);
void add_training(Kernels& table);

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
