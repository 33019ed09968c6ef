#include "core/size.h"

#include <taper/ops.h>

#include <charconv>
#include <cmath>
#include <utility>

#include "base/optional_parts.h"

namespace taper {
namespace detail {
namespace {

using enum Arithmetic;

bool is_division(Arithmetic function) { return function >= truediv && function <= mod; }

// Applies a comparison, max or min. It returns nothing for any other function.
template <class T>
std::optional<Scalar> compare(Arithmetic function, T a, T b) {
  switch (function) {
    case eq:
      return a == b;
    case ne:
      return a != b;
    case lt:
      return a < b;
    case le:
      return a <= b;
    case gt:
      return a > b;
    case ge:
      return a >= b;
    case max:
      return std::max(a, b);
    case min:
      return std::min(a, b);
    default:
      return std::nullopt;
  }
}

// Python rounds the exact decimal value, so round(2.675, 2) is 2.67.
double round_to_decimals(double value, double decimals) {
  // The range of a double is about 1e-324 to 1e308.
  if (!std::isfinite(value) || decimals > 323) return value;
  if (decimals < 0) {
    const double unit = std::pow(10.0, std::min(-decimals, 308.0));
    return std::nearbyint(value / unit) * unit;
  }
  const std::string text = show_fixed(value, static_cast<int>(decimals));
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

double apply_transcendental(Arithmetic function, double a) {
  if (function == sin) return std::sin(a);
  if (function == cos) return std::cos(a);
  if (function == tanh) return std::tanh(a);
  if (function == exp) return std::exp(a);
  if (function == log) return std::log(a);
  if (function == log2) return std::log2(a);
  return if_built<kHasRareMath>("rare functions (TAPER_RARE_MATH)", [&] {
    using Function = double (*)(double);
    // In the order of Arithmetic.
    static constexpr Function kFunctions[] = {std::tan,  std::asin, std::acos, std::atan,
                                              std::sinh, std::cosh, std::tanh, std::asinh};
    return kFunctions[static_cast<int>(function) - static_cast<int>(tan)](a);
  });
}

Scalar apply_real(Arithmetic function, double a, double b) {
  if (function >= sin) return apply_transcendental(function, a);
  if (const auto result = compare(function, a, b)) return *result;
  check(b != 0 || !is_division(function), "division of {} by zero", a);
  switch (function) {
    case neg:
      return -a;
    case pos:
    case to_float:
      return a;
    case abs:
      return std::abs(a);
    case to_int:
      return Scalar(a).to<int64_t>();
    case floor:
      return Scalar(std::floor(a)).to<int64_t>();
    case ceil:
      return Scalar(std::ceil(a)).to<int64_t>();
    case round:
      return Scalar(std::nearbyint(a)).to<int64_t>();
    case sqrt:
      return std::sqrt(a);
    case add:
      return a + b;
    case sub:
      return a - b;
    case mul:
      return a * b;
    case truediv:
      return a / b;
    case floordiv:
      return floor_div(a, b);
    case ceildiv:
      return std::ceil(a / b);
    case mod:
      return floor_mod(a, b);
    case pow:
      return std::pow(a, b);
    case round_decimal:
      return round_to_decimals(a, b);
    default:
      fail_type("bitwise arithmetic needs integers, not {} and {}", a, b);
  }
}

Scalar apply_complex(Arithmetic function, Complex a, Complex b) {
  if (function == eq || function == ne) return (a == b) == (function == eq);
  check(function == neg || (function >= add && function <= truediv), "expected a real number, not {}",
        Scalar(a));
  switch (function) {
    case neg:
      return -a;
    case add:
      return a + b;
    case sub:
      return a - b;
    case mul:
      return a * b;
    default:
      return a / b;
  }
}

int64_t power(int64_t base, int64_t exponent) {
  if (exponent == 0) return 1;
  const int64_t half = power(base, exponent / 2);
  return checked_mul(checked_mul(half, half), exponent % 2 == 0 ? 1 : base);
}

Scalar apply_integer(Arithmetic function, int64_t a, int64_t b) {
  if (const auto result = compare(function, a, b)) return *result;
  check(b != 0 || !is_division(function), "division of {} by zero", a);
  check(b >= 0 || (function != lshift && function != rshift), "cannot shift by {} bits", b);
  switch (function) {
    case neg:
      return checked_mul(a, -1);
    case abs:
      return checked_mul(a, a < 0 ? -1 : 1);
    case pos:
    case to_int:
    case floor:
    case ceil:
    case round:
      return a;
    case add:
      return checked_add(a, b);
    case sub:
      return checked_add(a, checked_mul(b, -1));
    case mul:
      return checked_mul(a, b);
    // Dividing the most negative integer by -1 would trap, so that divisor is handled apart.
    case floordiv:
      return b == -1 ? checked_mul(a, b) : floor_div(a, b);
    case ceildiv:
      return b == -1 ? checked_mul(a, b) : floor_div(a, b) + (a % b != 0 ? 1 : 0);
    case mod:
      return b == -1 ? 0 : floor_mod(a, b);
    case lshift:
      return checked_mul(a, power(2, b));
    case rshift:
      return a >> std::min<int64_t>(b, 63);
    case and_:
      return a & b;
    case or_:
      return a | b;
    case xor_:
      return a ^ b;
    default:
      if (function == pow && b >= 0) return power(a, b);
      return apply_real(function, static_cast<double>(a), static_cast<double>(b));
  }
}

// With a symbolic operand, this calls an operator, which the active capture records.
Size on_sizes(Arithmetic function, Size a, Size b) {
  const bool constant = a.id_() == kNoSymbol && b.id_() == kNoSymbol;
  return as_size(constant ? apply_integer(function, a.value(), b.value())
                          : arithmetic(static_cast<int64_t>(function), a, b));
}

}  // namespace

void throw_undecided() { throw Undecided{}; }

std::optional<Arithmetic> find_arithmetic(std::string_view name) {
  // SymPy's GreaterThan and LessThan include equality.
  static constexpr std::pair<Arithmetic, std::string_view> kNames[] = {
    {neg, " neg "},
    {pos, " pos Integer Identity "},
    {abs, " abs Abs "},
    {not_, " not sym_not Not "},
    {to_int, " int trunc sym_int TruncToInt "},
    {to_float, " float sym_float ToFloat "},
    {floor, " floor FloorToInt "},
    {ceil, " ceil ceiling CeilToInt "},
    {round, " round RoundToInt "},
    {sqrt, " sqrt "},
    {add, " add Add "},
    {sub, " sub "},
    {mul, " mul Mul "},
    {truediv, " truediv IntTrueDiv FloatTrueDiv Rational "},
    {floordiv, " floordiv FloorDiv CleanDiv "},
    {ceildiv, " CeilDiv "},
    {mod, " mod Mod PythonMod "},
    {pow, " pow Pow FloatPow PowByNatural "},
    {lshift, " lshift LShift "},
    {rshift, " rshift RShift "},
    {and_, " and_ And BitwiseFn_bitwise_and "},
    {or_, " or_ Or BitwiseFn_bitwise_or "},
    {xor_, " xor BitwiseFn_bitwise_xor "},
    {max, " max sym_max Max "},
    {min, " min sym_min Min "},
    {eq, " eq Eq Equality "},
    {ne, " ne Ne Unequality "},
    {lt, " lt Lt StrictLessThan "},
    {le, " le Le LessThan "},
    {gt, " gt Gt StrictGreaterThan "},
    {ge, " ge Ge GreaterThan "},
    {if_else, " sym_ite Where "},
    {round_decimal, " RoundDecimal "},
    {sin, " sin "},
    {cos, " cos "},
    {tan, " tan "},
    {asin, " asin "},
    {acos, " acos "},
    {atan, " atan "},
    {sinh, " sinh "},
    {cosh, " cosh "},
    {tanh, " tanh "},
    {asinh, " asinh "},
    {exp, " exp "},
    {log, " log "},
    {log2, " log2 "},
  };
  for (const std::string_view prefix : {"_sym_", "OpaqueUnaryFn_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  const std::string word = " " + std::string(name) + " ";
  for (const auto& [function, names] : kNames) {
    if (names.find(word) != std::string_view::npos) return function;
  }
  return std::nullopt;
}

int operand_count(Arithmetic function) {
  if (function < add || function >= sin) return 1;
  return function == if_else ? 3 : 2;
}

Scalar apply(Arithmetic function, const Scalar& a, const Scalar& b, const Scalar& c) {
  if (function == not_) return !a.to<bool>();
  if (function == if_else) return a.to<bool>() ? b : c;
  if (a.is_complex() || b.is_complex()) return apply_complex(function, a.to<Complex>(), b.to<Complex>());
  if (a.is_floating_point() || b.is_floating_point())
    return apply_real(function, a.to<double>(), b.to<double>());
  const Scalar result = apply_integer(function, a.to<int64_t>(), b.to<int64_t>());
  // The bitwise functions, max and min of two bools give a bool.
  const bool stays_bool = a.is_bool() && b.is_bool() && function >= and_ && function <= min;
  return stays_bool ? Scalar(result.to<bool>()) : result;
}

Size size_of(const Tensor& t, int64_t dim) {
  const int64_t size = t.size(dim);
  dim = wrap_dim(dim, t.dim());
  return (t.impl_().dynamic_dims >> dim & 1) != 0 ? sym_size(t, dim) : size;
}

SizeList sizes_of(const Tensor& t) {
  SizeList sizes;
  for (int64_t d = 0; d < t.dim(); ++d) sizes.push_back(size_of(t, d));
  return sizes;
}

Size numel_of(const Tensor& t) { return product(sizes_of(t)); }

Size product(const SizeList& sizes) {
  Size count = sizes.empty() ? 1 : sizes[0];
  for (int64_t d = 1; d < sizes.size(); ++d) count = count * sizes[d];
  return count;
}

Size max_size(Size a, Size b) { return on_sizes(max, a, b); }
Size min_size(Size a, Size b) { return on_sizes(min, a, b); }

Shape values(const SizeList& sizes) {
  Shape shape;
  for (const Size size : sizes) shape.push_back(size.value());
  return shape;
}

Shape examples(const SizeList& sizes) {
  Shape shape;
  for (const Size size : sizes) shape.push_back(size.example_());
  return shape;
}

}  // namespace detail

Size operator+(Size a, Size b) { return detail::on_sizes(detail::Arithmetic::add, a, b); }
Size operator-(Size a, Size b) { return detail::on_sizes(detail::Arithmetic::sub, a, b); }
Size operator*(Size a, Size b) { return detail::on_sizes(detail::Arithmetic::mul, a, b); }
Size operator/(Size a, Size b) { return detail::on_sizes(detail::Arithmetic::floordiv, a, b); }
Size operator%(Size a, Size b) { return detail::on_sizes(detail::Arithmetic::mod, a, b); }

double Scalar::real_part() const {
  detail::check(imaginary_ == 0, "expected a real number, not {}", *this);
  return real_;
}

int64_t Scalar::truncated() const {
  detail::check(real_part() >= -0x1p63 && real_ < 0x1p63, "{} cannot be converted to an integer", real_);
  return static_cast<int64_t>(real_);
}

std::string to_string(const Scalar& scalar) {
  const Scalar number = scalar.example_();
  if (number.is_bool()) return number.to<bool>() ? "True" : "False";
  if (number.is_complex()) {
    const auto z = number.to<detail::Complex>();
    return detail::format("({}{}{}j)", z.real(), std::signbit(z.imag()) ? "" : "+", z.imag());
  }
  return number.is_integer() ? std::to_string(number.to<int64_t>())
                             : detail::show_number(number.to<double>());
}

}  // namespace taper
