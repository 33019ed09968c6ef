// The common transcendental functions in float64, by Taylor series on a reduced argument.
#pragma once

#include "backends/cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {

using Doubles = Vector<double>;
// The tags of vectors of double and of int64.
inline constexpr hn::ScalableTag<double> kD;
inline constexpr hn::ScalableTag<int64_t> kL;

// ln(2) in two parts. The first is short enough for its product with an exponent to be exact.
inline constexpr double kLn2High = 0x1.62e42feep-1;
inline constexpr double kLn2Low = 0x1.a39ef35793c76p-33;

HWY_INLINE Doubles splat_double(double x) { return splat<double>(x); }

constexpr double factorial(int n) { return n == 0 ? 1 : n * factorial(n - 1); }

// 1 / first! + x / (first + step)! + x^2 / (first + 2 step)! + ... + x^n / last!
template <int kFirst, int kStep, int kLast>
HWY_INLINE Doubles series(Doubles x) {
  constexpr double kTerm = 1 / factorial(kFirst);
  if constexpr (kFirst == kLast)
    return splat_double(kTerm);
  else
    return hn::MulAdd(series<kFirst + kStep, kStep, kLast>(x), x, splat_double(kTerm));
}

// Returns the integer nearest to x, and also writes it to `n`.
HWY_INLINE Doubles round_to_integer(Doubles x, Vector<int64_t>& n) {
  const Doubles rounder = splat_double(0x1.8p52);
  const Doubles shifted = x + rounder;
  n = hn::BitCast(kL, shifted) - hn::BitCast(kL, rounder);
  return shifted - rounder;
}

// Returns 2^n for n in [-1022, 1023].
HWY_INLINE Doubles power_of_two(Vector<int64_t> n) {
  return hn::BitCast(kD, hn::ShiftLeft<52>(n + hn::Set(kL, 1023)));
}

// Splits exp(x) into (1 + result) * 2^n.
HWY_INLINE Doubles exp_fraction(Doubles x, Vector<int64_t>& n) {
  const Doubles whole = round_to_integer(x * splat_double(std::numbers::log2e), n);
  const Doubles r =
      hn::NegMulAdd(whole, splat_double(kLn2Low), hn::NegMulAdd(whole, splat_double(kLn2High), x));
  return hn::MulAdd(r * r, series<2, 1, 13>(r), r);
}

HWY_INLINE Doubles exp(Doubles x) {
  auto n = hn::Zero(kL);
  const Doubles mantissa = exp_fraction(clamp(x, splat_double(-746), splat_double(710)), n) + splat_double(1);
  // 2^n comes as two factors, so that the result can be subnormal or infinite.
  const auto half = hn::ShiftRight<1>(n);
  return mantissa * power_of_two(half) * power_of_two(n - half);
}

HWY_INLINE Doubles sigmoid(Doubles x) {
  const Doubles e = exp(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < splat_double(0), e, splat_double(1)) / (splat_double(1) + e);
}

// tanh(|x|) is -t / (t + 2), where t = exp(-2 |x|) - 1 is found without cancellation.
HWY_INLINE Doubles tanh(Doubles x) {
  auto n = hn::Zero(kL);
  const Doubles fraction = exp_fraction(at_least(hn::Abs(x) * splat_double(-2), splat_double(-80)), n);
  const Doubles t = hn::MulAdd(fraction, power_of_two(n), power_of_two(n) - splat_double(1));
  return hn::CopySign(t / (t + splat_double(2)), x);
}

HWY_INLINE Doubles log(Doubles x) {
  const auto subnormal = x < splat_double(0x1p-1022);
  const auto bits = hn::BitCast(kL, hn::IfThenElse(subnormal, x * splat_double(0x1p54), x));
  // x = m * 2^e with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh(s).
  const auto e = hn::ShiftRight<52>(bits - hn::Set(kL, 0x3FE6A09E667F3BCD));
  const Doubles f = hn::BitCast(kD, bits - hn::ShiftLeft<52>(e)) - splat_double(1);
  const Doubles s = f / (f + splat_double(2));
  const Doubles z = s * s;
  const Doubles rest = z * polynomial(z, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9, 2.0 / 11, 2.0 / 13, 2.0 / 15,
                                      2.0 / 17, 2.0 / 19, 2.0 / 21);
  const Doubles power = hn::ConvertTo(kD, e) - hn::IfThenElseZero(subnormal, splat_double(54));
  const Doubles low = hn::MulAdd(power, splat_double(kLn2Low), hn::NegMulAdd(s, f - rest, f));
  return fix_special_logs(x, hn::MulAdd(power, splat_double(kLn2High), low));
}

// sin(x + kQuarterTurns * pi / 2), by the same method as in float32.
template <int kQuarterTurns>
HWY_INLINE Doubles sine(Doubles x) {
  if (!hn::AllTrue(kD, hn::Abs(x) < splat_double(0x1p20))) return scalar_sine<kQuarterTurns>(x);
  auto n = hn::Zero(kL);
  const Doubles turns = round_to_integer(x * splat_double(2 / std::numbers::pi), n);
  Doubles r = x;
  for (const double part : {0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104})
    r = hn::NegMulAdd(turns, splat_double(part), r);
  const Doubles z = hn::Neg(r * r);
  const Doubles sin = hn::MulAdd(r * z, series<3, 2, 17>(z), r);
  const auto quadrant = n + hn::Set(kL, kQuarterTurns);
  const Doubles value =
      hn::IfThenElse(hn::RebindMask(kD, hn::TestBit(quadrant, hn::Set(kL, 1))), series<0, 2, 16>(z), sin);
  const Doubles result =
      hn::Xor(value, hn::BitCast(kD, hn::ShiftLeft<62>(hn::And(quadrant, hn::Set(kL, 2)))));
  return kQuarterTurns == 0 ? hn::IfThenElse(x == splat_double(0), x, result) : result;  // sin(-0) is -0.
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
