// Arithmetic on sizes and other numbers, by Python's rules. See "Sizes" in docs/adding-an-operator.md.
#pragma once

#include <exception>
#include <optional>
#include <string_view>

#include "core/tensor.h"

namespace taper {
namespace detail {

// Thrown when a ref branches on a size that the graph's inputs decide. The capture keeps that node whole.
struct Undecided : std::exception {
  const char* what() const noexcept override {
    return "a value that must be a constant depends on the inputs";
  }
};

// Saved programs hold these numbers, so add to them only at the end.
enum class Arithmetic : uint8_t {
  neg,
  pos,
  abs,
  not_,
  to_int,
  to_float,
  floor,
  ceil,
  round,
  sqrt,  // One operand.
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
  round_decimal,  // Two operands.
  sin,            // One operand.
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

// By the name that Python, PyTorch or SymPy gives it, without any module.
std::optional<Arithmetic> find_arithmetic(std::string_view name);
int operand_count(Arithmetic function);
// On constants. Overflow and division by zero are errors.
Scalar apply(Arithmetic function, const Scalar& a, const Scalar& b = 0, const Scalar& c = 0);

inline Size as_size(const Scalar& number) {
  return Size::symbolic_(number.example_().to<int64_t>(), number.id_());
}

Size size_of(const Tensor& t, int64_t dim);
SizeList sizes_of(const Tensor& t);
Size numel_of(const Tensor& t);
Size product(const SizeList& sizes);
Size max_size(Size a, Size b);
Size min_size(Size a, Size b);

// For kernels and shape functions, which never see a symbol.
Shape values(const SizeList& sizes);
// For a ref's checks, which must not decide its result.
Shape examples(const SizeList& sizes);

}  // namespace detail

// Division and remainder round down, as in Python. A comparison throws Undecided where it has to.
Size operator+(Size a, Size b);
Size operator-(Size a, Size b);
Size operator*(Size a, Size b);
Size operator/(Size a, Size b);
Size operator%(Size a, Size b);
inline bool operator==(Size a, Size b) {
  return (a.id_() != detail::kNoSymbol && a.id_() == b.id_()) || a.value() == b.value();
}

}  // namespace taper
