// Each tail of these distributions is the density times a series or a continued fraction. The density then
// cancels out of the slope, so nothing underflows, and the series is differentiated term by term.
#include "backends/cpu/kernels/sample_slopes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace taper::detail::cpu {
namespace {

// The terms that a series needs grow as the root of its parameters. Expansions take over well before this.
constexpr int kMaxTerms = 100'000;
constexpr int kTermsAtOnce = 8;

// A number and its derivative.
struct Dual {
  Dual(double value, double slope = 0) : value(value), slope(slope) {}
  double value;
  double slope;
};

Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
Dual operator*(Dual a, Dual b) { return {a.value * b.value, a.slope * b.value + a.value * b.slope}; }
Dual operator*(Dual a, double b) { return {a.value * b, a.slope * b}; }

// The convergents of 1 / (first + a1 / (b1 + a2 / (b2 + ...))), by the three-term recurrence.
class ContinuedFraction {
 public:
  explicit ContinuedFraction(Dual first) : bottom_(first) {}

  void append(Dual a, Dual b) {
    const Dual top = b * top_ + a * top_before_;
    const Dual bottom = b * bottom_ + a * bottom_before_;
    top_before_ = top_;
    bottom_before_ = bottom_;
    top_ = top;
    bottom_ = bottom;
  }

  // Returns the derivative of factor * fraction, over the factor, given the derivative of the factor's log.
  // It also rescales the recurrence, which keeps it in range.
  double slope_with(double log_slope) {
    const double scale = 1 / bottom_.value;
    for (Dual* part : {&top_, &top_before_, &bottom_, &bottom_before_}) *part = *part * scale;
    return top_.value * (log_slope - bottom_.slope) + top_.slope;
  }

 private:
  Dual top_ = 1;
  Dual top_before_ = 0;
  Dual bottom_;
  Dual bottom_before_ = 1;
};

// Calls extend(1), extend(2) and so on, until the fraction's slope has settled.
template <class Extend>
double settled_slope(ContinuedFraction& fraction, double log_slope, double tolerance, Extend extend) {
  double slope = fraction.slope_with(log_slope);
  for (int n = 1; n < kMaxTerms; ++n) {
    extend(static_cast<double>(n));
    const double before = slope;
    slope = fraction.slope_with(log_slope);
    if (!(std::abs(slope - before) > tolerance * std::abs(slope))) break;
  }
  return slope;
}

// Returns digamma(a) - log(a + 8), for a positive `a`. It takes eight steps of the recurrence, in pairs, and
// then the asymptotic series. It has no branch, and lets a caller join all its logarithms into one.
double digamma_less_log(double a) {
  const double product = a * (a + 7);
  const double steps =
      (2 * a + 7) * (1 / product + 1 / (product + 6) + 1 / (product + 10) + 1 / (product + 12));
  const double inverse = 1 / (a + 8);
  const double square = inverse * inverse;
  double series = 0;
  for (const double coefficient : {-691.0 / 32760, 1.0 / 132, -1.0 / 240, 1.0 / 252, -1.0 / 120, 1.0 / 12})
    series = (series + coefficient) * square;
  return -steps - inverse / 2 - series;
}

// log(x) - digamma(a).
double log_less_digamma(double x, double a) { return std::log(x / (a + 8)) - digamma_less_log(a); }

// log(1 + x) / x, with its limit at 0.
double log1p_ratio(double x) { return x == 0 ? 1 : std::log1p(x) / x; }

// The lower tail of Beta(a, b) is x^a (1 - x)^b / (a B(a, b)) times a continued fraction. This returns that
// fraction's slope_with(). The terms are multiplied through by their denominators, so that none divides.
double beta_tail_slope(Dual a, Dual b, double x, double log_slope, double tolerance) {
  ContinuedFraction fraction(1);
  fraction.append((a + b) * -x, a + 1);
  return settled_slope(fraction, log_slope, tolerance, [&](double m) {
    fraction.append((b - m) * (m * x), a + 2 * m);
    fraction.append((a + m) * (a + b + m) * -x, a + (2 * m + 1));
  });
}

}  // namespace

double gamma_sample_slope(double shape, double x, double tolerance) {
  if (x == 0) return 0;
  if (!(shape > 0 && x > 0)) return std::numeric_limits<double>::quiet_NaN();
  // Near the center of a large shape, these are the first two terms from Temme's uniform expansion.
  const double excess = x / shape - 1;
  if (std::abs(excess) < 0.5 && excess * excess + 1 / shape < 10 * tolerance * shape)
    return (1 + excess) * log1p_ratio(excess) + (2 + excess) / (12 * shape);
  if (x < shape + 5 && x < 1.5 * shape + 5) {
    // The lower tail is x^shape exp(-x) / gamma(shape + 1) times the sum of x^n / ((shape + 1)...(shape +
    // n)).
    double term = 1;
    double log_slope = log_less_digamma(x, shape + 1);
    double total = log_slope;
    // A test after each term would be mispredicted more often than the extra terms cost.
    for (int n = 1; n < kMaxTerms; n += kTermsAtOnce) {
      std::array<double, kTermsAtOnce> inverses{};
      for (int k = 0; k < kTermsAtOnce; ++k) inverses[k] = 1 / (shape + (n + k));
      for (const double inverse : inverses) {
        term *= x * inverse;
        log_slope -= inverse;
        total += term * log_slope;
      }
      if (term * (std::abs(log_slope) + inverses.back()) < tolerance * std::abs(total)) break;
    }
    return -x / shape * total;
  }
  // The upper tail is x^shape exp(-x) / gamma(shape) times Legendre's continued fraction.
  const Dual a(shape, 1);
  ContinuedFraction fraction(x + 1 - a);
  return x * settled_slope(fraction, log_less_digamma(x, shape), tolerance,
                           [&](double n) { fraction.append((a - n) * n, x + 2 * n + 1 - a); });
}

double beta_sample_slope(double a, double b, double x, double tolerance) {
  if (x == 0) return 0;
  if (!(a > 0 && b > 0 && x > 0 && x <= 1)) return std::numeric_limits<double>::quiet_NaN();
  // For large parameters, a quantile keeps its Kullback-Leibler divergence from the mean. The relative error
  // of that is below 1 / min(a, b).
  if (std::min(a, b) > 1e6) {
    const double ratio = x * (a + b) / a;
    return ratio * (ratio < 0.5 ? std::log(ratio) / (ratio - 1) : log1p_ratio(ratio - 1)) / (a + b);
  }
  // log(x) + digamma(a + b) - digamma(own).
  const auto log_slope = [&](double own) {
    return log_less_digamma(x * (a + b + 8), own) + digamma_less_log(a + b);
  };
  if (x < (a + 1) / (a + b + 2)) return -x / a * beta_tail_slope({a, 1}, b, x, log_slope(a + 1), tolerance);
  // The upper tail is the lower one of Beta(b, a), at 1 - x.
  return x / b * beta_tail_slope(b, {a, 1}, 1 - x, log_slope(a), tolerance);
}

}  // namespace taper::detail::cpu
