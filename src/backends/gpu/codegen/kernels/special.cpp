// GPU code for the special functions. At poles and outside their domains they give the same values as the
// CPU's, in backends/cpu/kernels/pointwise/special.h.
#include "backends/cpu/kernels/pointwise/special.h"

#include "backends/gpu/codegen/kernels/pointwise_ops.h"

namespace taper::detail::gpu {
namespace {

// W is the type in which these functions compute. Their series suffer from cancellation, so it is float64 on
// every device that has that type.
constexpr std::string_view kWideType = R"(#if defined(__OPENCL_VERSION__) && !defined(cl_khr_fp64)
typedef float W;
#else
typedef double W;
#endif
#define PI ((W)3.14159265358979323846)
#define IS_POLE(x) ((x) <= 0 && (x) == floor(x))
)";

// The inverses of erfc and erf, by three steps of Halley's method. The first guess for erfc is
// formula 26.2.22 of Abramowitz and Stegun.
constexpr std::string_view kInverses = R"(FUNCTION W inverse_erfc(W y) {
  const W tail = y > 1 ? 2 - y : y, t = sqrt(-2 * log(tail / 2));
  W x = (t - (2.30753f + 0.27061f * t) / (1 + t * (0.99229f + 0.04481f * t))) * 0.70710678f;
  for (int i = 0; i < 3; ++i) {
    const W by = (erfc(x) - tail) * exp(x * x / 2) * exp(x * x / 2) * sqrt(PI) / 2;
    x += by / (1 - x * by);
  }
  return y == 1 ? 0 : (tail == 0 ? (W)INF : x) * (y > 1 ? -1 : 1);
}
FUNCTION W inverse_erf(W y) {
  if (!(fabs(y) < 0.5f)) return copysign(inverse_erfc(1 - fabs(y)), y);
  W x = y * sqrt(PI) / 2;
  for (int i = 0; i < 3; ++i) {
    const W by = (y - erf(x)) * exp(x * x) * sqrt(PI) / 2;
    x += by / (1 - x * by);
  }
  return x;
}
)";

// erfcx(x) = exp(x * x) * erfc(x). Above 8, where the factors would leave the type's range, it is an
// asymptotic series.
constexpr std::string_view kScaledErfc = R"(FUNCTION W scaled_erfc(W x) {
  if (!(x > 8)) return exp(x * x) * erfc(x);
  W sum = 1, term = 1;
  for (int k = 1; k < 20; ++k) sum += term *= -(2 * k - 1) / (2 * x * x);
  return sum / sqrt(PI) / x;
}
)";

// The scaled modified Bessel functions of order 0 and 1. I(x) * exp(-|x|) is a power series below 25, and
// Hankel's asymptotic series above. K(x) * exp(x) is its integral representation, summed by the trapezoid
// rule.
constexpr std::string_view kBessel = R"(FUNCTION W scaled_i(int order, W x) {
  const W size = fabs(x);
  W sum = 1, term = 1;
  if (size < 25) {
    for (int k = 1; k < 50; ++k) sum += term *= x * x / (4 * k * (k + order));
    return sum * exp(-size) * (order == 1 ? x / 2 : 1);
  }
  for (int k = 1; k < 24; ++k) sum += term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size);
  return (order == 1 && x < 0 ? -sum : sum) / sqrt(2 * PI * size);
}
FUNCTION W scaled_k(int order, W x) {
  if (!(x > 0 && x < INF)) return x == 0 ? INF : x > 0 ? 0 : NOT_A_NUMBER;
  const W by = fmin((W)0.2f, 0.5f / sqrt(x));
  W sum = 0.5f, fall = 0;
  for (int k = 1; fall < 45; ++k) {
    const W rise = 2 * sinh(k * by / 2) * sinh(k * by / 2);
    sum += exp(-(fall = x * rise)) * (1 + order * rise);
  }
  return sum * by;
}
)";

// The Hurwitz zeta function and the digamma function (psi), both by the Euler-Maclaurin formula.
constexpr std::string_view kZeta = R"(FUNCTION W bernoulli(int n) {
  return n == 2 ? (W)1 / 6 : n == 4 || n == 8 ? (W)-1 / 30 : n == 6 ? (W)1 / 42 : n == 10 ? (W)5 / 66 : n == 12 ? (W)-691 / 2730 : (W)7 / 6;
}
FUNCTION W zeta_sum(W s, W q) {
  W sum = 0;
  for (int k = 0; k < 12; ++k) sum += pow(q, -s), q += 1;
  W term = pow(q, -s);
  if (term == 0) return sum;
  sum += term * (q / (s - 1) + 0.5f), term *= s / q / 2;
  for (int n = 2; n <= 14; n += 2) sum += term * bernoulli(n), term *= (s + n - 1) * (s + n) / (q * q * (n + 1) * (n + 2));
  return sum;
}
FUNCTION W hurwitz(W s, W q) {
  if (!(s > 1) || q != q) return s == 1 && q == q ? INF : NOT_A_NUMBER;
  if (q > 0) return zeta_sum(s, q);
  if (IS_POLE(q) || s != floor(s)) return IS_POLE(q) ? INF : NOT_A_NUMBER;
  const W rest = q - floor(q);
  return zeta_sum(s, rest) + pow((W)-1, s) * (zeta_sum(s, 1 - rest) - zeta_sum(s, 1 - q));
}
FUNCTION W psi(W x) {
  if (IS_POLE(x)) return x == 0 ? copysign((W)INF, -x) : NOT_A_NUMBER;
  W sum = x < 0 ? -PI / tan(PI * (x - rint(x))) : 0, power = 1;
  for (x = x < 0 ? 1 - x : x; x < 12; x += 1) sum -= 1 / x;
  for (int n = 2; n <= 14; n += 2) sum -= bernoulli(n) / n * (power /= x * x);
  return sum + log(x) - 0.5f / x;
}
)";

// Returns the body for an orthogonal polynomial of degree b at a, by its three-term recurrence. `first` is
// the polynomial of degree 1 in x. `next` gives degree k + 1 from `value` (degree k) and `before` (degree k -
// 1).
std::string polynomial(std::string_view first, std::string_view next) {
  return text("if (!(b >= 1)) return b > -1; const W x = a; W before = 1, value = ", first,
              "; for (int k = 1; k < (int)b && value == value; ++k) { const W after = ", next,
              "; before = value, value = after; } return value;");
}

struct SpecialSource {
  std::string_view helpers = {};  // The device functions that the body calls.
  std::string body = {};  // The body of a function of a and b. It is empty if the function has no GPU code.
};

SpecialSource source_of(Special function) {
  using enum Special;
  constexpr std::string_view kChebyshev = "2 * x * value - before";
  const int order = function == i1 || function == i1e || function == k1 || function == k1e ? 1 : 0;
  switch (function) {
    case exponent:
      return {"", "int power = 0; frexp(a, &power); return fabs(a) < INF ? power : 0;"};
    case mantissa:
      return {"", "int power; return frexp(a, &power);"};
    case lgamma:
      return {"", "return lgamma((W)a);"};
    case hypot:
      return {"", "return hypot(a, b);"};
    case erfinv:
      return {kInverses, "return inverse_erf(a);"};
    case ndtri:
      return {kInverses, "return -sqrt((W)2) * inverse_erfc(2 * (W)a);"};
    case erfcx:
      return {kScaledErfc, "return scaled_erfc(a);"};
    case i0:
    case i1:
      return {kBessel, text("return scaled_i(", order, ", a) * exp(fabs((W)a));")};
    case i0e:
    case i1e:
      return {kBessel, text("return scaled_i(", order, ", a);")};
    case k0:
    case k1:
      return {kBessel, text("return scaled_k(", order, ", a) * exp(-(W)a);")};
    case k0e:
    case k1e:
      return {kBessel, text("return scaled_k(", order, ", a);")};
    case zeta:
      return {kZeta, "return hurwitz(a, b);"};
    case polygamma:
      return {kZeta, "return b == 0 ? psi(a) : -pow((W)-1, (W)b) * tgamma((W)b + 1) * hurwitz(b + 1, a);"};
    case chebyshev_t:
      return {"", polynomial("x", kChebyshev)};
    case chebyshev_u:
      return {"", polynomial("2 * x", kChebyshev)};
    case chebyshev_v:
      return {"", polynomial("2 * x - 1", kChebyshev)};
    case chebyshev_w:
      return {"", polynomial("2 * x + 1", kChebyshev)};
    case hermite_h:
      return {"", polynomial("2 * x", "2 * (x * value - k * before)")};
    case hermite_he:
      return {"", polynomial("x", "x * value - k * before")};
    case laguerre:
      return {"", polynomial("1 - x", "((2 * k + 1 - x) * value - k * before) / (k + 1)")};
    case legendre:
      return {"", polynomial("x", "((2 * k + 1) * x * value - k * before) / (k + 1)")};
    default:
      return {};
  }
}

}  // namespace

bool supports_special(int64_t function) { return !source_of(static_cast<Special>(function)).body.empty(); }

std::string print_special(Kernel& kernel, int64_t function, const std::string& a, std::string b) {
  const auto [helpers, body] = source_of(static_cast<Special>(function));
  kernel.helper(kWideType).helper(helpers).helper(
      text("FUNCTION T special", function, "(T a, T b) { ", body, " }\n"));
  // A polynomial's time grows with its degree, so the degree is limited.
  if (static_cast<Special>(function) >= Special::chebyshev_t) {
    kernel.may_fail("DEGREE_TOO_HIGH", Error::Kind::runtime, "a degree is above the limit of {}");
    b = text("(", b, " > 1000000 ? (DEGREE_TOO_HIGH(1000000, 0, 0), (T)0) : ", b, ")");
  }
  return text("special", function, "(", a, ", ", b, ")");
}

}  // namespace taper::detail::gpu
