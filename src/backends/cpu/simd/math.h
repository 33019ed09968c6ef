// Transcendental functions on vectors. Highway's own are wrong at NaN, infinity and overflow.
// The polynomials are minimax fits on the stated ranges. A test sweeps the float32 values against libm.
#pragma once

// On x86, GCC interleaves independent chains of operations only if asked.
#ifndef __clang__
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include "backends/cpu/simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {

// c0 + c1 x + c2 x^2 + ...
template <class X, class... Rest>
HWY_INLINE X polynomial(X x, hn::TFromV<X> c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return splat<hn::TFromV<X>>(c0);
  else
    return hn::MulAdd(polynomial(x, rest...), x, splat<hn::TFromV<X>>(c0));
}

// Returns 2^n for n in [-127, 128], except that -127 gives 0 and 128 gives infinity.
HWY_INLINE V power_of_two(hn::Vec<Ints> n) {
  return hn::BitCast(kF, hn::ShiftLeft<23>(n + hn::Set(kI, 127)));
}

// Splits exp(x) into result * 2^n.
HWY_INLINE V exp_mantissa(V x, hn::Vec<Ints>& n) {
  const V rounder = splat(0x1.8p23F);  // Adding this leaves the nearest integer in the low bits.
  const V shifted = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), rounder);
  const V whole = shifted - rounder;
  n = hn::BitCast(kI, shifted) - hn::BitCast(kI, rounder);
  // r = x - whole * ln(2), so |r| <= ln(2) / 2. The constant comes in two parts, of which the first is short
  // enough for its product to be exact.
  const V r = hn::NegMulAdd(whole, splat(1.42860677e-06F), hn::NegMulAdd(whole, splat(0.693145752F), x));
  return polynomial(r, 1.0F, 1.0F, 0.499999934F, 0.166665202F, 0.0416683894F, 0.00836877332F, 0.00138146964F);
}

HWY_INLINE V exp(V x) {
  auto n = hn::Zero(kI);
  const V mantissa = exp_mantissa(clamp(x, splat(-104), splat(89)), n);
  // 2^n comes as two factors, so that the result can be subnormal or infinite.
  const auto half = hn::ShiftRight<1>(n);
  return mantissa * power_of_two(half) * power_of_two(n - half);
}

// exp(x) for x <= 0. It returns 0 in place of a subnormal value, which would slow whatever multiplies the
// result.
HWY_INLINE V exp_nonpositive(V x) {
  auto n = hn::Zero(kI);
  const auto tiny = x < splat(-87);
  const V mantissa = exp_mantissa(hn::IfThenZeroElse(tiny, x), n);
  return hn::IfThenZeroElse(tiny, mantissa * power_of_two(n));
}

// 2^x for x <= 0, with a relative error of 2e-7. The result is 0 below -126.5. A coarse result is
// about to be rounded to bfloat16, and has an error of 1e-4.
template <bool kIsCoarse = false>
HWY_INLINE V exp2_nonpositive(V x) {
#if HWY_TARGET == HWY_AVX3
  // One instruction takes x - floor(x), and another multiplies by 2^floor(x).
  const V r{_mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  const V mantissa = kIsCoarse ? polynomial(r, 1.0F, 0.695116825F, 0.227644822F, 0.0770671974F)
                               : polynomial(r, 1.0F, 0.693151312F, 0.240164449F, 0.0557999155F, 0.0090170269F,
                                            0.00186713169F);
  return V{
    _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x.raw, splat(-126).raw, _CMP_NLT_UQ), mantissa.raw, x.raw)};
#else
  const V rounder = splat(0x1.8p23F + 127);  // Adding this leaves the biased exponent in the low bits.
  x = at_least(x, splat(-127));
  const V shifted = x + rounder;
  const V r = x - (shifted - rounder);
  const V mantissa = kIsCoarse ? polynomial(r, 1.0F, 0.69328293F, 0.24221101F, 0.0550089512F)
                               : polynomial(r, 1.0F, 0.693146978F, 0.240222421F, 0.055507336F, 0.00967151135F,
                                            0.00132647665F);
  return mantissa * hn::BitCast(kF, hn::ShiftLeft<23>(hn::BitCast(kI, shifted)));
#endif
}

// Corrects a logarithm where x is not positive and finite. For a negative x, NaN and infinity, the square
// root happens to be the right answer.
template <class X, class T = hn::TFromV<X>>
HWY_INLINE X fix_special_logs(X x, X result) {
  const auto ordinary = hn::And(x > splat<T>(0), x < splat<T>(kInfinity));
  if (hn::AllTrue(hn::DFromV<X>(), ordinary)) return result;
  return hn::IfThenElse(ordinary, result,
                        hn::IfThenElse(x == splat<T>(0), splat<T>(-kInfinity), hn::Sqrt(x)));
}

HWY_INLINE V log(V x) {
  const auto subnormal = x < splat(0x1p-126F);
  const auto bits = hn::BitCast(kI, hn::IfThenElse(subnormal, x * splat(0x1p24F), x));
  // x = m * 2^e with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh(s).
  const auto e = hn::ShiftRight<23>(bits - hn::Set(kI, 0x3F3504F3));
  const V f = hn::BitCast(kF, bits - hn::ShiftLeft<23>(e)) - splat(1);
  const V s = f / (f + splat(2));
  const V z = s * s;
  const V series = z * polynomial(z, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
  const V power = hn::ConvertTo(kF, e) - hn::IfThenElseZero(subnormal, splat(24));
  const V low = hn::MulAdd(power, splat(1.42860677e-06F), hn::NegMulAdd(s, f - series, f));
  return fix_special_logs(x, hn::MulAdd(power, splat(0.693145752F), low));
}

// Near 0, 1 - exp(-2 |x|) would cancel, so a polynomial takes its place there.
HWY_INLINE V tanh(V x) {
  const V a = hn::Abs(x);
  const V z = x * x;
  const V small = hn::MulAdd(
      a * z, polynomial(z, -0.333332854F, 0.133315256F, -0.0537460769F, 0.0206584417F, -0.00572541701F), a);
  const V e = exp_nonpositive(a * splat(-2));
  return hn::CopySignToAbs(hn::IfThenElse(a < splat(0.62F), small, (splat(1) - e) / (splat(1) + e)), x);
}

// Returns 1 + exp(-x). It is infinite for x below -88.4, where 2^n has the exponent of an infinity.
HWY_INLINE V sigmoid_denominator(V x) {
  auto n = hn::Zero(kI);
  const V mantissa = exp_mantissa(hn::Neg(clamp(x, splat(-88.5F), splat(20))), n);
  return hn::MulAdd(mantissa, power_of_two(n), splat(1));
}

HWY_INLINE V sigmoid(V x) { return splat(1) / sigmoid_denominator(x); }
HWY_INLINE V silu(V x) { return x / sigmoid_denominator(x); }

// Returns the probability that a standard normal variable exceeds a >= 0. The polynomial fits its binary
// logarithm on [0, 6]. Beyond 6 the probability is under 1e-9, and the result is 0.
HWY_INLINE V normal_tail(V a) {
  const V log2 =
      polynomial(a, -0.999999973F, -1.15110596F, -0.459203788F, -0.0525031021F, 0.00705830808F,
                 -0.00011297843F, -0.000211364355F, 5.15134716e-05F, -5.62114545e-06F, 2.45645126e-07F);
  return hn::IfThenZeroElse(a > splat(6), exp2_nonpositive(log2));
}

HWY_INLINE V erf(V x) {
  const V a = hn::Abs(x);
  const V small = a * polynomial(x * x, 1.12837917F, -0.376126271F, 0.112836002F, -0.0268544447F,
                                 0.00518953546F, -0.000802084232F, 7.88912299e-05F);
  const V large = hn::NegMulAdd(splat(2), normal_tail(a * splat(std::numbers::sqrt2_v<float>)), splat(1));
  return hn::CopySignToAbs(hn::IfThenElse(a < splat(1), small, large), x);
}

// For a >= 0, erfc(a) exp(a^2) is t times a polynomial in t = 2 / (2 + a). Above 10.2, erfc(a) rounds to 0.
HWY_INLINE V erfc(V x) {
  const V a = clamp(hn::Abs(x), splat(0), splat(10.2F));
  const V t = splat(2) / (splat(2) + a);
  const V scaled = t * polynomial(t - splat(0.5F), 0.510791361F, 0.68716085F, 0.558939099F, 0.145749763F,
                                  -0.171870723F, -0.103148878F, 0.0954743475F, 0.0490461774F, -0.0601549409F);
  // `head` has the first 12 bits of a, so its square is exact. Rounding the whole of a^2 would cost up to 60
  // units in the last place.
  const V head = hn::BitCast(kF, hn::And(hn::BitCast(kI, a), hn::Set(kI, ~0xFFF)));
  const V tail = scaled * exp_nonpositive((head - a) * (head + a)) * exp(hn::Neg(head * head));
  return hn::IfThenElse(x < splat(0), splat(2) - tail, tail);
}

HWY_INLINE V gelu(V x) {
  const V tail = normal_tail(hn::Abs(x));
  return x * hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

// x (1 + tanh u) / 2 is x sigmoid(2 u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
HWY_INLINE V gelu_tanh(V x) {
  return x / sigmoid_denominator(x * polynomial(x * x, 1.59576912F, 0.0713548163F));
}

// A function's slope is its derivative.
HWY_INLINE V gelu_slope(V x) {
  const V tail = normal_tail(hn::Abs(x));
  const V density = exp2_nonpositive(x * x * splat(-std::numbers::log2e_v<float> / 2)) * splat(0.398942280F);
  return hn::MulAdd(x, density, hn::IfThenElse(x < splat(0), tail, splat(1) - tail));
}

// Returns the slope of x * sigmoid(u), where `gate` is sigmoid(u) and `inner` is x times the slope of u.
template <class X>
HWY_INLINE X gated_slope(X gate, X inner) {
  return hn::MulAdd(inner, gate * (splat<hn::TFromV<X>>(1) - gate), gate);
}

HWY_INLINE V gelu_tanh_slope(V x) {
  return gated_slope(sigmoid(x * polynomial(x * x, 1.59576912F, 0.0713548163F)),
                     x * polynomial(x * x, 1.59576912F, 3 * 0.0713548163F));
}

// Calls libm on each lane. It serves arguments that are too large for sine() to reduce exactly.
template <int kQuarterTurns, class X, class T = hn::TFromV<X>>
HWY_INLINE X scalar_sine(X x) {
  T lanes[kLanesOf<T>];
  store(x, lanes);
  for (T& lane : lanes) lane = kQuarterTurns == 0 ? std::sin(lane) : std::cos(lane);
  return load(lanes);
}

// sin(x + kQuarterTurns * pi / 2).
template <int kQuarterTurns>
HWY_INLINE V sine(V x) {
  if (!hn::AllTrue(kF, hn::Abs(x) < splat(8192))) return scalar_sine<kQuarterTurns>(x);
  const V turns = hn::Round(x * splat(2 / std::numbers::pi_v<float>));
  // r = x - turns * pi / 2, with the constant in parts whose products are exact.
  V r = x;
  for (float part : {0x1.92p0F, 0x1.fb4p-12F, 0x1.444p-24F, 0x1.68c234p-39F})
    r = hn::NegMulAdd(turns, splat(part), r);
  const V z = r * r;
  const V sin = hn::MulAdd(r * z, polynomial(z, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880), r);
  const V cos = polynomial(z, 1.0F, -0.5F, 1.0F / 24, -1.0F / 720, 1.0F / 40320, -1.0F / 3628800);
  // Bit 0 of the quadrant chooses the cosine, and bit 1 flips the sign.
  const auto quadrant = hn::ConvertTo(kI, turns) + hn::Set(kI, kQuarterTurns);
  const V value = hn::IfThenElse(hn::RebindMask(kF, hn::TestBit(quadrant, hn::Set(kI, 1))), cos, sin);
  const V result = hn::Xor(value, hn::BitCast(kF, hn::ShiftLeft<30>(hn::And(quadrant, hn::Set(kI, 2)))));
  return kQuarterTurns == 0 ? hn::IfThenElse(x == splat(0), x, result) : result;  // sin(-0) is -0.
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
