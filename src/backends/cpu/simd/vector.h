// The vector types and basic operations of one instruction set. The build names the set in TAPER_ISA, and
// gives Highway its target. It uses no -m flag, so an inline function that is shared with other files never
// holds an instruction that the CPU may lack.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#include "backends/cpu/kernels/kernels.h"

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Ints = hn::RebindToSigned<Floats>;
template <class T>
using Vector = hn::Vec<hn::ScalableTag<T>>;
using V = Vector<float>;  // Nearly every loop computes in this type.

// Highway's operations take one of these tags to say which type of vector they return.
inline constexpr Floats kF;
inline constexpr Ints kI;
template <class T>
inline constexpr int64_t kLanesOf = hn::MaxLanes(hn::ScalableTag<T>());
inline constexpr int64_t kLanes = kLanesOf<float>;
// The number of vector registers.
inline constexpr int kRegisters = kLanes == 16 || HWY_ARCH_ARM_A64 ? 32 : 16;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T = float>
HWY_INLINE Vector<T> splat(std::type_identity_t<T> x) {
  return hn::Set(hn::ScalableTag<T>(), x);
}
template <class T>
HWY_INLINE Vector<T> load(const T* from) {
  return hn::LoadU(hn::ScalableTag<T>(), from);
}
template <class T>
HWY_INLINE void store(Vector<T> v, T* to) {
  hn::StoreU(v, hn::ScalableTag<T>(), to);
}

// These touch only the first `count` lanes in memory; the other lanes load as 0.
template <class T>
HWY_INLINE Vector<T> load(const T* from, int64_t count) {
  if (count >= kLanesOf<T>) return load(from);
#if HWY_MEM_OPS_MIGHT_FAULT && HWY_TARGET != HWY_AVX2
  T lanes[kLanesOf<T>] = {};
  std::copy_n(from, count, lanes);
  return load(lanes);
#else
  const hn::ScalableTag<T> tag;
  return hn::MaskedLoad(hn::FirstN(tag, count), tag, from);
#endif
}

template <class T>
HWY_INLINE void store(Vector<T> v, T* to, int64_t count) {
  if (count >= kLanesOf<T>) return store(v, to);
#if HWY_TARGET == HWY_AVX2
  const auto mask = hn::FirstN(kF, count * (kLanes / kLanesOf<T>));
  _mm256_maskstore_ps(reinterpret_cast<float*>(to), _mm256_castps_si256(mask.raw), hn::BitCast(kF, v).raw);
#elif HWY_MEM_OPS_MIGHT_FAULT
  T lanes[kLanesOf<T>];
  store(v, lanes);
  std::copy_n(lanes, count, to);
#else
  const hn::ScalableTag<T> tag;
  hn::BlendedStore(v, hn::FirstN(tag, count), tag, to);
#endif
}

// Returns `v` in the first `count` lanes, and `rest` in the others.
HWY_INLINE V keep_first(V v, int64_t count, float rest) {
  return count >= kLanes ? v : hn::IfThenElse(hn::FirstN(kF, count), v, splat(rest));
}

// Calls body(index, lanes) for each vector of [0, count). Only the last call may have fewer lanes than a
// vector.
template <class T = float, class Body>
HWY_INLINE void for_vectors(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanesOf<T> <= count; i += kLanesOf<T>) body(i, kLanesOf<T>);
  if (i < count) body(i, count - i);
}

// Calls body(0) to body(kCount - 1). If `body` takes its index as `auto`, the index is a compile-time
// constant. Only then does GCC keep an array that the body indexes in registers.
template <int kCount, class Body>
HWY_INLINE void unrolled(Body body) {
  if constexpr (kCount > 0) {
    unrolled<kCount - 1>(body);
    body(std::integral_constant<int, kCount - 1>());
  }
}

// Stores value(index, lanes) over [0, count), several vectors at a time. A polynomial is one long chain of
// dependent operations, and a core does not look far enough ahead to overlap the chains of a plain loop.
template <class T, class Value>
HWY_INLINE void store_all(T* out, int64_t count, Value value) {
  constexpr int kGroup = kRegisters / 8;
  constexpr int64_t kEach = kLanesOf<T>;
  int64_t i = 0;
  for (; i + kGroup * kEach <= count; i += kGroup * kEach) {
    Vector<T> results[kGroup];
    unrolled<kGroup>([&](auto g) { results[g] = value(i + g * kEach, kEach); });
    unrolled<kGroup>([&](auto g) { store(results[g], out + i + g * kEach); });
  }
  for_vectors<T>(count - i, [&](int64_t j, int64_t n) { store(value(i + j, n), out + i + j, n); });
}

// sum += a * b, in the order written and with the sum in one register. Left to itself, GCC moves a full
// tile's sums between registers and spills some, which costs a quarter of the speed.
template <class X>
HWY_INLINE void accumulate(X& sum, X a, X b) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto raw = sum.raw;
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare the instructions.
  if constexpr (std::is_same_v<X, V>)
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  else
    asm volatile("vfmadd231pd %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  sum.raw = raw;
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

HWY_INLINE float sum_of(V v) { return hn::GetLane(hn::SumOfLanes(kF, v)); }

// Unlike Highway's Min and Max, these return NaN if `x` is NaN.
#if HWY_ARCH_X86  // Its instructions return their second operand when either operand is NaN.
template <class X>
HWY_INLINE X at_least(X x, X low) {
  return hn::Max(low, x);
}
template <class X>
HWY_INLINE X at_most(X x, X high) {
  return hn::Min(high, x);
}
#else
template <class X>
HWY_INLINE X at_least(X x, X low) {
  return hn::IfThenElse(x < low, low, x);
}
template <class X>
HWY_INLINE X at_most(X x, X high) {
  return hn::IfThenElse(x > high, high, x);
}
#endif
template <class X>
HWY_INLINE X clamp(X x, X low, X high) {
  return at_most(at_least(x, low), high);
}
// These return NaN if either operand is NaN, as torch.maximum and torch.minimum do.
template <class X>
HWY_INLINE X maximum(X a, X b) {
  return hn::IfThenElse(hn::IsNaN(b), b, at_least(a, b));
}
template <class X>
HWY_INLINE X minimum(X a, X b) {
  return hn::IfThenElse(hn::IsNaN(b), b, at_most(a, b));
}

// Each of these fills in the entries of the table that one file of this folder defines.
void add_pointwise_loops(Kernels& table);
void add_copy_loops(Kernels& table);
void add_row_loops(Kernels& table);
void add_float32_matmul_loops(Kernels& table);
void add_widening_loops(Kernels& table);
void add_group_matmul_loops(Kernels& table);
void add_int4_search(Kernels& table);
void add_float64_loops(Kernels& table);
void add_attention_loops(Kernels& table);
void add_convolution_loops(Kernels& table);
void add_filter_loops(Kernels& table);
void add_quantization_loops(Kernels& table);
void add_training_loops(Kernels& table);
void add_probe_loops(Kernels& table);

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
