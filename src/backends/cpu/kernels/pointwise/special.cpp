#include "backends/cpu/kernels/pointwise/special.h"

#include <array>
#include <boost/math/special_functions/airy.hpp>
#include <boost/math/special_functions/bessel.hpp>
#include <boost/math/special_functions/beta.hpp>
#include <boost/math/special_functions/digamma.hpp>
#include <boost/math/special_functions/erf.hpp>
#include <cmath>
#include <numbers>

#include "base/check.h"

namespace taper::detail::cpu {
namespace {

namespace math = boost::math;
namespace policies = math::policies;
using std::numbers::pi;

// Errors give NaN or infinity, and nothing is computed in long double.
using Quiet = policies::policy<
    policies::domain_error<policies::ignore_error>, policies::pole_error<policies::ignore_error>,
    policies::overflow_error<policies::ignore_error>, policies::evaluation_error<policies::ignore_error>,
    policies::rounding_error<policies::ignore_error>, policies::promote_double<false>>;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
// Past this, exp(x) is about to overflow, and asymptotic series are exact after a few terms.
constexpr double kFar = 600;
constexpr double kMaxDegree = 1e6;

bool is_pole(double x) { return x <= 0 && x == std::floor(x); }

// std::lgamma writes a global.
double log_gamma(double x, int* sign = nullptr) {
  int ignored = 0;
  return lgamma_r(x, sign ? sign : &ignored);
}

// Hankel's series: I(x) exp(-x) sqrt(2 pi x) for sign -1, and K(x) exp(x) sqrt(2 x / pi) for sign 1.
double hankel(int order, double x, double sign) {
  double sum = 1, term = 1;
  for (int k = 1; k < 10; ++k)
    sum += term *= sign * (4 * order * order - (2 * k - 1) * (2 * k - 1)) / (8 * k * x);
  return sum;
}

double bessel_i(int order, double x, bool scaled) {
  const double size = std::abs(x), sign = order == 1 ? std::copysign(1.0, x) : 1;
  if (size < kFar) return sign * math::cyl_bessel_i(order, size, Quiet()) * (scaled ? std::exp(-size) : 1);
  const double value = sign * hankel(order, size, -1) / std::sqrt(2 * pi * size);
  return scaled ? value : value * std::exp(size);
}

double bessel_k(int order, double x, bool scaled) {
  if (x <= 0) return x == 0 ? kInf : kNaN;
  if (x < kFar) return math::cyl_bessel_k(order, x, Quiet()) * (scaled ? std::exp(x) : 1);
  return hankel(order, x, 1) * std::sqrt(pi / (2 * x)) * (scaled ? 1 : std::exp(-x));
}

double erfcx(double x) {
  if (x * x < kFar || x < 0) return std::exp(x * x) * std::erfc(x);
  double sum = 1, term = 1;
  for (int k = 1; k < 10; ++k) sum += term *= -(2 * k - 1) / (2 * x * x);
  return sum * std::numbers::inv_sqrtpi / x;
}

// Hurwitz's, by the formula of Euler and Maclaurin.
double zeta(double s, double q) {
  if (s <= 1) return s == 1 ? kInf : kNaN;
  if (q <= 0 && (is_pole(q) || s != std::floor(s))) return is_pole(q) ? kInf : kNaN;
  if (q < 0) {  // The negative terms are the start of another such sum, with their signs changed.
    const double rest = q - std::floor(q);
    return zeta(s, rest) + std::pow(-1, s) * (zeta(s, 1 - rest) - zeta(s, 1 - q));
  }
  double sum = 0;
  for (int k = 0; k < 12; ++k) sum += std::pow(q++, -s);
  double term = std::pow(q, -s);
  if (term == 0) return sum;
  sum += term * (q / (s - 1) + 0.5);
  term *= s / q / 2;
  constexpr std::array kBernoulli = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                     5.0 / 66, -691.0 / 2730, 7.0 / 6,  -3617.0 / 510};
  for (double n = 2; const double bernoulli : kBernoulli) {
    sum += term * bernoulli;
    term *= (s + n - 1) * (s + n) / (q * q * (n + 1) * (n + 2));
    n += 2;
  }
  return sum;
}

double polygamma(double x, double order) {
  if (order == 0)
    return x == 0 ? std::copysign(kInf, -x) : is_pole(x) ? kNaN : x == kInf ? x : math::digamma(x, Quiet());
  return -std::pow(-1, order) * std::tgamma(order + 1) * zeta(order + 1, x);
}

double igamma(double a, double x, bool upper) {
  if (a < 0 || x < 0 || (a == x && (a == 0 || a == kInf))) return kNaN;
  if (a == 0 || x == kInf) return upper ? 0 : 1;
  if (x == 0 || a == kInf) return upper ? 1 : 0;
  return upper ? math::gamma_q(a, x, Quiet()) : math::gamma_p(a, x, Quiet());
}

double beta(double a, double b) {
  if (a > 0 && b > 0) return a + b == kInf ? (a == b ? kNaN : 0) : math::beta(a, b, Quiet());
  if (is_pole(b)) std::swap(a, b);
  // The poles of two gamma functions cancel.
  if (is_pole(a)) return b > 0 && is_pole(a + b) ? std::pow(-1, b) * beta(1 - a - b, b) : kInf;
  if (is_pole(a + b)) return 0;
  std::array<int, 3> signs{};
  const double size =
      std::exp(log_gamma(a, signs.data()) + log_gamma(b, &signs[1]) - log_gamma(a + b, &signs[2]));
  return size * signs[0] * signs[1] * signs[2];
}

// By the family's recurrence of three terms.
double polynomial(Special family, double x, double degree) {
  using enum Special;
  if (degree < 1) return degree <= -1 ? 0 : 1;
  check(degree <= kMaxDegree, "the degree {} is above the limit of {}", degree, kMaxDegree);
  double before = 1;
  double value = family == laguerre                              ? 1 - x
                 : family == chebyshev_t || family >= hermite_he ? x
                                                                 : 2 * x + (family == chebyshev_v   ? -1
                                                                            : family == chebyshev_w ? 1
                                                                                                    : 0);
  for (int k = 1; k < static_cast<int>(degree) && !std::isnan(value); ++k) {
    const double next = family == hermite_h    ? 2 * (x * value - k * before)
                        : family == hermite_he ? x * value - k * before
                        : family == laguerre   ? ((2 * k + 1 - x) * value - k * before) / (k + 1)
                        : family == legendre   ? ((2 * k + 1) * x * value - k * before) / (k + 1)
                                               : 2 * x * value - before;
    before = std::exchange(value, next);
  }
  return value;
}

}  // namespace

double special(Special function, double x) {
  using enum Special;
  int power = 0;
  if (std::isnan(x)) return function == exponent ? 0 : x;
  switch (function) {
    case exponent:
      std::frexp(x, &power);
      return power;
    case mantissa:
      return std::frexp(x, &power);
    case lgamma:
      return log_gamma(x);
    case erfinv:
      return math::erf_inv(x, Quiet());
    case erfcx:
      return cpu::erfcx(x);
    case ndtri:
      return -std::numbers::sqrt2 * math::erfc_inv(2 * x, Quiet());
    case airy_ai:
      return std::isinf(x) ? kNaN : x > kFar ? 0 : math::airy_ai(x, Quiet());
    case j0:
      return ::j0(x);
    case j1:
      return ::j1(x);
    case y0:
      return ::y0(x);
    case y1:
      return ::y1(x);
    case i0:
    case i0e:
      return bessel_i(0, x, function == i0e);
    case i1:
    case i1e:
      return bessel_i(1, x, function == i1e);
    case k0:
    case k0e:
      return bessel_k(0, x, function == k0e);
    default:
      return bessel_k(1, x, function == k1e);
  }
}

double special(Special function, double a, double b) {
  using enum Special;
  if (function == hypot) return std::hypot(a, b);
  if (function >= chebyshev_t) return std::isnan(b) ? 0 : polynomial(function, a, b);
  if (std::isnan(a) || std::isnan(b)) return kNaN;
  switch (function) {
    case polygamma:
      return cpu::polygamma(a, b);
    case zeta:
      return cpu::zeta(a, b);
    case beta:
      return cpu::beta(a, b);
    default:
      return cpu::igamma(a, b, function == igammac);
  }
}

}  // namespace taper::detail::cpu
