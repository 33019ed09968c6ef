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

// With this policy Boost gives NaN or infinity instead of throwing, and never computes in long double.
using Quiet = policies::policy<
    policies::domain_error<policies::ignore_error>, policies::pole_error<policies::ignore_error>,
    policies::overflow_error<policies::ignore_error>, policies::evaluation_error<policies::ignore_error>,
    policies::rounding_error<policies::ignore_error>, policies::promote_double<false>>;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
// Past this, exp(x) is about to overflow, and asymptotic series are exact after a few terms.
constexpr double kFar = 600;
constexpr double kMaxDegree = 1e6;

// Whether the gamma function has a pole at x.
bool is_pole(double x) { return x <= 0 && x == std::floor(x); }

// std::lgamma writes the sign to a global variable, so threads cannot share it.
double log_gamma(double x, int* sign = nullptr) {
  int ignored = 0;
  return lgamma_r(x, sign ? sign : &ignored);
}

// Hankel's asymptotic series. With sign -1 it is I(x) exp(-x) sqrt(2 pi x), and with sign 1 it is
// K(x) exp(x) sqrt(2 x / pi).
double hankel(int order, double x, double sign) {
  double sum = 1;
  double term = 1;
  for (int k = 1; k < 10; ++k) {
    term *= sign * (4 * order * order - (2 * k - 1) * (2 * k - 1)) / (8 * k * x);
    sum += term;
  }
  return sum;
}

// The modified Bessel function of the first kind. If `scaled`, it is multiplied by exp(-|x|).
double bessel_i(int order, double x, bool scaled) {
  const double size = std::abs(x);
  const double sign = order == 1 ? std::copysign(1.0, x) : 1;
  if (size < kFar) return sign * math::cyl_bessel_i(order, size, Quiet()) * (scaled ? std::exp(-size) : 1);
  const double value = sign * hankel(order, size, -1) / std::sqrt(2 * pi * size);
  return scaled ? value : value * std::exp(size);
}

// The modified Bessel function of the second kind. If `scaled`, it is multiplied by exp(x).
double bessel_k(int order, double x, bool scaled) {
  if (x <= 0) return x == 0 ? kInf : kNaN;
  if (x < kFar) return math::cyl_bessel_k(order, x, Quiet()) * (scaled ? std::exp(x) : 1);
  return hankel(order, x, 1) * std::sqrt(pi / (2 * x)) * (scaled ? 1 : std::exp(-x));
}

// Returns exp(x^2) erfc(x). Where the first factor would overflow, it sums the asymptotic series.
double erfcx(double x) {
  if (x * x < kFar || x < 0) return std::exp(x * x) * std::erfc(x);
  double sum = 1;
  double term = 1;
  for (int k = 1; k < 10; ++k) {
    term *= -(2 * k - 1) / (2 * x * x);
    sum += term;
  }
  return sum * std::numbers::inv_sqrtpi / x;
}

// Hurwitz's zeta function, the sum of (q + k)^-s. It adds the first terms, and estimates the others by the
// Euler-Maclaurin formula.
double zeta(double s, double q) {
  if (s <= 1) return s == 1 ? kInf : kNaN;
  if (is_pole(q)) return kInf;
  if (q < 0) {
    if (s != std::floor(s)) return kNaN;
    // The terms with a negative base are the start of another such sum, with their signs changed.
    const double rest = q - std::floor(q);
    return zeta(s, rest) + std::pow(-1, s) * (zeta(s, 1 - rest) - zeta(s, 1 - q));
  }
  double sum = 0;
  for (int k = 0; k < 12; ++k) {
    sum += std::pow(q, -s);
    q += 1;
  }
  double term = std::pow(q, -s);
  if (term == 0) return sum;
  sum += term * (q / (s - 1) + 0.5);
  term *= s / q / 2;
  constexpr std::array kBernoulli = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                     5.0 / 66, -691.0 / 2730, 7.0 / 6,  -3617.0 / 510};
  double n = 2;
  for (const double bernoulli : kBernoulli) {
    sum += term * bernoulli;
    term *= (s + n - 1) * (s + n) / (q * q * (n + 1) * (n + 2));
    n += 2;
  }
  return sum;
}

double digamma(double x) {
  if (x == 0) return std::copysign(kInf, -x);
  if (is_pole(x)) return kNaN;
  return x == kInf ? x : math::digamma(x, Quiet());
}

double polygamma(double x, double order) {
  if (order == 0) return digamma(x);
  return -std::pow(-1, order) * std::tgamma(order + 1) * zeta(order + 1, x);
}

// The regularized incomplete gamma function, lower or upper.
double igamma(double a, double x, bool upper) {
  if (a < 0 || x < 0 || (a == x && (a == 0 || a == kInf))) return kNaN;
  if (a == 0 || x == kInf) return upper ? 0 : 1;
  if (x == 0 || a == kInf) return upper ? 1 : 0;
  return upper ? math::gamma_q(a, x, Quiet()) : math::gamma_p(a, x, Quiet());
}

double beta(double a, double b) {
  if (a > 0 && b > 0) {
    if (a + b == kInf) return a == b ? kNaN : 0;
    return math::beta(a, b, Quiet());
  }
  if (is_pole(b)) std::swap(a, b);
  // The result is gamma(a) gamma(b) / gamma(a + b). It is finite at a pole only if the denominator has one
  // too.
  if (is_pole(a)) return b > 0 && is_pole(a + b) ? std::pow(-1, b) * beta(1 - a - b, b) : kInf;
  if (is_pole(a + b)) return 0;
  std::array<int, 3> signs{};
  const double size =
      std::exp(log_gamma(a, signs.data()) + log_gamma(b, &signs[1]) - log_gamma(a + b, &signs[2]));
  return size * signs[0] * signs[1] * signs[2];
}

double polynomial_of_degree_one(Special family, double x) {
  switch (family) {
    case Special::laguerre:
      return 1 - x;
    case Special::chebyshev_u:
    case Special::hermite_h:
      return 2 * x + 0.0;  // The sum turns -0 into 0.
    case Special::chebyshev_v:
      return 2 * x - 1;
    case Special::chebyshev_w:
      return 2 * x + 1;
    default:
      return x;
  }
}

// Returns the polynomial of degree k + 1, given those of degrees k and k - 1.
double next_polynomial(Special family, double x, int k, double value, double before) {
  switch (family) {
    case Special::hermite_h:
      return 2 * (x * value - k * before);
    case Special::hermite_he:
      return x * value - k * before;
    case Special::laguerre:
      return ((2 * k + 1 - x) * value - k * before) / (k + 1);
    case Special::legendre:
      return ((2 * k + 1) * x * value - k * before) / (k + 1);
    default:
      return 2 * x * value - before;
  }
}

double polynomial(Special family, double x, double degree) {
  if (degree < 1) return degree <= -1 ? 0 : 1;
  check(degree <= kMaxDegree, "the degree {} is above the limit of {}", degree, kMaxDegree);
  double before = 1;
  double value = polynomial_of_degree_one(family, x);
  for (int k = 1; k < static_cast<int>(degree) && !std::isnan(value); ++k) {
    const double next = next_polynomial(family, x, k, value, before);
    before = value;
    value = next;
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
      if (std::isinf(x)) return kNaN;
      return x > kFar ? 0 : math::airy_ai(x, Quiet());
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
