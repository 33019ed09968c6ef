// The common transcendental functions in float64, by Taylor series on a reduced argument.
#pragma once

#include "backends/cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {

using W = Vector<double>;
inline constexpr hn::ScalableTag<double> kD;
inline constexpr hn::ScalableTag<int64_t> kL;

// ln 2 in two parts, the first short enough for its product with an exponent to be exact.
inline constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;

HWY_INLINE W wide(double x) { return splat<double>(x); }

constexpr double factorial(int n) { return n == 0 ? 1 : n * factorial(n - 1); }

// 1 / first! + x / (first + step)! + x^2 / (first + 2 step)! + ... + x^n / last!
template <int kFirst, int kStep, int kLast>
HWY_INLINE W series(W x) {
  constexpr double kTerm = 1 / factorial(kFirst);
  if constexpr (kFirst == kLast)
    return wide(kTerm);
  else
    return hn::MulAdd(series<kFirst + kStep, kStep, kLast>(x), x, wide(kTerm));
}

// The integer nearest to x, and in `n` the same as an integer.
HWY_INLINE W nearest(W x, Vector<int64_t>& n) {
  const W rounder = wide(0x1.8p52);
  const W shifted = x + rounder;
  n = hn::BitCast(kL, shifted) - hn::BitCast(kL, rounder);
  return shifted - rounder;
}

HWY_INLINE W power_of_two(Vector<int64_t> n) {
  return hn::BitCast(kD, hn::ShiftLeft<52>(n + hn::Set(kL, 1023)));
}

// exp(x) = (1 + result) * 2^n.
HWY_INLINE W exp_fraction(W x, Vector<int64_t>& n) {
  const W whole = nearest(x * wide(std::numbers::log2e), n);
  const W r = hn::NegMulAdd(whole, wide(kLn2Low), hn::NegMulAdd(whole, wide(kLn2High), x));
  return hn::MulAdd(r * r, series<2, 1, 13>(r), r);
}

HWY_INLINE W exp(W x) {
  auto n = hn::Zero(kL);
  const W mantissa = exp_fraction(clamp(x, wide(-746), wide(710)), n) + wide(1);
  const auto half = hn::ShiftRight<1>(n);  // Two factors reach subnormals and infinity.
  return mantissa * power_of_two(half) * power_of_two(n - half);
}

HWY_INLINE W sigmoid(W x) {
  const W e = exp(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < wide(0), e, wide(1)) / (wide(1) + e);
}

// With t = exp(-2 |x|) - 1, which is found without cancellation, it is -t / (t + 2).
HWY_INLINE W tanh(W x) {
  auto n = hn::Zero(kL);
  const W fraction = exp_fraction(at_least(hn::Abs(x) * wide(-2), wide(-80)), n);
  const W t = hn::MulAdd(fraction, power_of_two(n), power_of_two(n) - wide(1));
  return hn::CopySign(t / (t + wide(2)), x);
}

HWY_INLINE W log(W x) {
  const auto subnormal = x < wide(0x1p-1022);
  const auto bits = hn::BitCast(kL, hn::IfThenElse(subnormal, x * wide(0x1p54), x));
  // x = m * 2^e with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh(s).
  const auto e = hn::ShiftRight<52>(bits - hn::Set(kL, 0x3FE6A09E667F3BCD));
  const W f = hn::BitCast(kD, bits - hn::ShiftLeft<52>(e)) - wide(1);
  const W s = f / (f + wide(2));
  const W z = s * s;
  const W rest = z * polynomial(z, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9, 2.0 / 11, 2.0 / 13, 2.0 / 15, 2.0 / 17,
                                2.0 / 19, 2.0 / 21);
  const W power = hn::ConvertTo(kD, e) - hn::IfThenElseZero(subnormal, wide(54));
  const W low = hn::MulAdd(power, wide(kLn2Low), hn::NegMulAdd(s, f - rest, f));
  return with_edges_of_log(x, hn::MulAdd(power, wide(kLn2High), low));
}

// sin(x + kQuarterTurns * pi / 2).
template <int kQuarterTurns>
HWY_INLINE W sine(W x) {
  if (!hn::AllTrue(kD, hn::Abs(x) < wide(0x1p20))) return sine_by_lanes<kQuarterTurns>(x);
  auto n = hn::Zero(kL);
  const W turns = nearest(x * wide(2 / std::numbers::pi), n);
  W r = x;
  for (const double part : {0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104})
    r = hn::NegMulAdd(turns, wide(part), r);
  const W z = hn::Neg(r * r);
  const W sin = hn::MulAdd(r * z, series<3, 2, 17>(z), r);
  const auto quadrant = n + hn::Set(kL, kQuarterTurns);
  const W value =
      hn::IfThenElse(hn::RebindMask(kD, hn::TestBit(quadrant, hn::Set(kL, 1))), series<0, 2, 16>(z), sin);
  const W result = hn::Xor(value, hn::BitCast(kD, hn::ShiftLeft<62>(hn::And(quadrant, hn::Set(kL, 2)))));
  return kQuarterTurns == 0 ? hn::IfThenElse(x == wide(0), x, result) : result;  // sin(-0) is -0.
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
