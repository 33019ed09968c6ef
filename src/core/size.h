// Arithmetic on sizes and other numbers, by Python's rules. See "Sizes" in docs/adding-an-operator.md.
#pragma once

#include <exception>
#include <optional>
#include <string_view>

#include "core/tensor.h"

namespace taper {
namespace detail {

// Thrown when code needs the value of a size that depends on a graph's inputs. If a ref throws it during a
// capture, the operator stays in the graph and is not decomposed.
struct Undecided : std::exception {
  const char* what() const noexcept override {
    return "a value that must be a constant depends on the inputs";
  }
};

// The functions of numbers that a graph can apply. Files store these values, so add new ones only at the end.
enum class Arithmetic : uint8_t {
  // One operand.
  neg,
  pos,
  abs,
  not_,
  to_int,
  to_float,
  floor,
  ceil,
  round,
  sqrt,
  // Two operands, except that if_else has three.
  add,
  sub,
  mul,
  truediv,
  floordiv,
  ceildiv,
  mod,
  pow,
  lshift,
  rshift,
  and_,
  or_,
  xor_,
  max,
  min,
  eq,
  ne,
  lt,
  le,
  gt,
  ge,
  if_else,
  round_decimal,
  // One operand.
  sin,
  cos,
  tan,
  asin,
  acos,
  atan,
  sinh,
  cosh,
  tanh,
  asinh,
  exp,
  log,
  log2,
};
inline constexpr Arithmetic kLastArithmetic = Arithmetic::log2;

// Looks a function up by its name in Python, PyTorch or SymPy, without the module's name.
std::optional<Arithmetic> find_arithmetic(std::string_view name);
int operand_count(Arithmetic function);
// Applies a function to constants. Overflow and division by zero are errors.
Scalar apply(Arithmetic function, const Scalar& a, const Scalar& b = 0, const Scalar& c = 0);

inline Size as_size(const Scalar& number) {
  return Size::symbolic_(number.example_().to<int64_t>(), number.id_());
}

// These keep a size symbolic if it varies with a graph's inputs. Refs use them in place of Tensor::size().
Size size_of(const Tensor& t, int64_t dim);
SizeList sizes_of(const Tensor& t);
Size numel_of(const Tensor& t);
Size product(const SizeList& sizes);
Size max_size(Size a, Size b);
Size min_size(Size a, Size b);

// The sizes as plain numbers, for kernels and shape functions. A symbolic size throws Undecided.
Shape values(const SizeList& sizes);
// The sizes that the example inputs had. A ref may check its arguments by these, but its result must not
// depend on them.
Shape examples(const SizeList& sizes);

}  // namespace detail

// Division and remainder round down, as in Python. A comparison throws Undecided if its result depends on
// a graph's inputs.
Size operator+(Size a, Size b);
Size operator-(Size a, Size b);
Size operator*(Size a, Size b);
Size operator/(Size a, Size b);
Size operator%(Size a, Size b);
inline bool operator==(Size a, Size b) {
  return (a.id_() != detail::kNoSymbol && a.id_() == b.id_()) || a.value() == b.value();
}

}  // namespace taper
