// The types in which operators take numbers.
#pragma once

#include <taper/shape.h>

#include <complex>
#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace taper {
namespace detail {

// Identifies a value of a graph. While a graph is being captured, a number that depends on the inputs carries
// a symbol, and reading that number as a constant throws. Outside capture, numbers carry no symbol.
using Symbol = int32_t;
inline constexpr Symbol kNoSymbol = -1;
[[noreturn]] void throw_undecided();

}  // namespace detail

// An operator's argument that is a size or an index, like PyTorch's SymInt. Pass any integer.
class Size {
 public:
  // Makes 0, or the given integer.
  Size() = default;
  template <std::integral I>
    requires(!std::same_as<I, bool>)
  Size(I value) : value_(static_cast<int64_t>(value)) {}

  // Returns the integer. It throws if the size is a value of a graph that is being captured.
  int64_t value() const {
    if (symbol_ != detail::kNoSymbol) detail::throw_undecided();
    return value_;
  }

  // The members that end in an underscore are for Taper's own use.
  static Size symbolic_(int64_t example, detail::Symbol symbol) {
    Size size(example);
    size.symbol_ = symbol;
    return size;
  }
  int64_t example_() const { return value_; }
  detail::Symbol id_() const { return symbol_; }

 private:
  int64_t value_ = 0;
  detail::Symbol symbol_ = detail::kNoSymbol;
};

// A list of sizes, which can be written as {2, 3}.
using SizeList = detail::SmallVector<Size>;

// A bool, an integer, a float or a complex number. A Scalar remembers which it is, because 2 and 2.0 promote
// differently.
class Scalar {
 public:
  // Any C++ number converts to a Scalar. The default is the integer 0.
  Scalar() = default;
  template <class T>
    requires std::is_arithmetic_v<T>
  Scalar(T value) {
    if constexpr (std::is_floating_point_v<T>) {
      kind_ = Kind::floating;
      real_ = static_cast<double>(value);
    } else {
      kind_ = std::is_same_v<T, bool> ? Kind::boolean : Kind::integer;
      whole_ = static_cast<int64_t>(value);
    }
  }
  template <class T>
  Scalar(std::complex<T> value) : real_(value.real()), imaginary_(value.imag()), kind_(Kind::complex) {}
  Scalar(Size size) : whole_(size.example_()), symbol_(size.id_()) {}

  // These tell which kind of number the Scalar holds.
  bool is_bool() const { return kind_ == Kind::boolean; }
  bool is_integer() const { return kind_ == Kind::integer; }
  bool is_floating_point() const { return kind_ == Kind::floating; }
  bool is_complex() const { return kind_ == Kind::complex; }

  // Converts to a C++ number. It throws Error if a float is outside the range of integers, or if an imaginary
  // part would be lost.
  template <class T>
  T to() const {
    if (symbol_ != detail::kNoSymbol) detail::throw_undecided();
    if (kind_ < Kind::floating) return static_cast<T>(whole_);
    if constexpr (std::is_same_v<T, bool>)
      return real_ != 0 || imaginary_ != 0;
    else if constexpr (std::is_integral_v<T>)
      return static_cast<T>(truncated());
    else if constexpr (std::is_floating_point_v<T>)
      return static_cast<T>(imaginary_ == 0 ? real_ : real_part());
    else
      return T(real_, imaginary_);
  }

  // The members that end in an underscore are for Taper's own use.
  Scalar with_id_(detail::Symbol symbol) const {
    Scalar copy = *this;
    copy.symbol_ = symbol;
    return copy;
  }
  Scalar example_() const { return with_id_(detail::kNoSymbol); }
  detail::Symbol id_() const { return symbol_; }

 private:
  enum class Kind : uint8_t { boolean, integer, floating, complex };

  int64_t truncated() const;
  double real_part() const;

  union {
    int64_t whole_ = 0;
    double real_;
  };
  double imaginary_ = 0;
  detail::Symbol symbol_ = detail::kNoSymbol;
  Kind kind_ = Kind::integer;
};

// Formats the number as Python does.
std::string to_string(const Scalar& scalar);

namespace detail {

// An optional list that can be written as {1, 2}, or as one number.
template <class List>
struct Maybe : std::optional<List> {
  using std::optional<List>::optional;
  Maybe(std::initializer_list<typename List::value_type> items) : std::optional<List>(List(items)) {}
};

// A bool that no number converts to, so that the 1 in var(x, 1) cannot mean `unbiased`.
struct Flag {
  template <std::same_as<bool> B>
  Flag(B on) : value(on) {}
  operator bool() const { return value; }
  bool value;
};

// A string that a literal 0 does not convert to, so that linalg_norm(x, 0) has one meaning.
struct Text : std::string_view {
  template <std::convertible_to<std::string_view> S>
  Text(const S& text) : std::string_view(text) {}
};

// An optional bool that no number converts to.
struct MaybeFlag : std::optional<bool> {
  template <class B>
    requires std::same_as<B, bool> || std::same_as<B, std::nullopt_t> || std::same_as<B, std::optional<bool>>
  MaybeFlag(B on) : std::optional<bool>(on) {}
};

}  // namespace detail
}  // namespace taper
