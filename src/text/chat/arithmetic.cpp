// Python's arithmetic operators. An integer has 64 bits here, so a larger one is refused.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/numbers.h"
#include "text/chat/printing.h"

namespace taper::text::jinja {
namespace {

void check_fits(bool overflowed) { check(!overflowed, "an integer does not fit in 64 bits"); }

int64_t integer_power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) check_fits(__builtin_mul_overflow(result, base, &result));
    if (exponent > 1) check_fits(__builtin_mul_overflow(base, base, &base));
  }
  return result;
}

int64_t compute_integers(Arithmetic operation, int64_t a, int64_t b) {
  int64_t result = 0;
  switch (operation) {
    case Arithmetic::add:
      check_fits(__builtin_add_overflow(a, b, &result));
      return result;
    case Arithmetic::subtract:
      check_fits(__builtin_sub_overflow(a, b, &result));
      return result;
    case Arithmetic::multiply:
      check_fits(__builtin_mul_overflow(a, b, &result));
      return result;
    case Arithmetic::power:
      return integer_power(a, b);
    default:
      check(b != 0, "division by zero");
      if (b == -1) return operation == Arithmetic::modulo ? 0 : compute_integers(Arithmetic::subtract, 0, a);
      return operation == Arithmetic::modulo ? detail::floor_mod(a, b) : detail::floor_div(a, b);
  }
}

double compute_reals(Arithmetic operation, double a, double b) {
  if (operation == Arithmetic::add) return a + b;
  if (operation == Arithmetic::subtract) return a - b;
  if (operation == Arithmetic::multiply) return a * b;
  if (operation == Arithmetic::power) {
    const double result = std::pow(a, b);
    check(std::isfinite(result) || !std::isfinite(a) || !std::isfinite(b), "{} ** {} is no real number", a,
          b);
    return result;
  }
  check(b != 0, "division by zero");
  if (operation == Arithmetic::divide) return a / b;
  if (operation == Arithmetic::modulo) return std::copysign(detail::floor_mod(a, b), b);
  return detail::floor_div(a, b);
}

bool is_list_or_tuple(const Value& value) {
  return value.is(Value::Kind::list) || value.is(Value::Kind::tuple);
}

Value add_strings(const Value& a, const Value& b) {
  const bool is_markup = a.is(Value::Kind::markup) || b.is(Value::Kind::markup);
  Text sum;
  for (const Value* part : {&a, &b}) {
    if (is_markup && part->is(Value::Kind::string)) {
      sum.append(escape_html(part->as_text()));
    } else {
      sum.append(part->as_text());
    }
  }
  return {std::move(sum), is_markup ? Value::Kind::markup : Value::Kind::string};
}

Value repeat(const Value& value, int64_t count) {
  if (value.is_string()) return {std::move(Text().append_repeated(value.as_text(), count)), value.kind()};
  const std::span<const Value> once = value.items();
  count = once.empty() ? 0 : std::clamp<int64_t>(count, 0, INT32_MAX);
  const MemoryCharge charge(count * once.size_bytes());
  Values items;
  items.reserve(count * once.size());
  for (int64_t i = 0; i < count; ++i) items.insert(items.end(), once.begin(), once.end());
  return Value::list(std::move(items), value.kind());
}

}  // namespace

Value compute(Arithmetic operation, const Value& a, const Value& b) {
  if (a.is_number() && b.is_number()) {
    const bool is_whole = a.is_integer() && b.is_integer() && operation != Arithmetic::divide &&
                          (operation != Arithmetic::power || b.as_integer() >= 0);
    return is_whole ? Value::integer(compute_integers(operation, a.as_integer(), b.as_integer()))
                    : Value::real(compute_reals(operation, a.as_real(), b.as_real()));
  }
  if (operation == Arithmetic::add && a.is_string() && b.is_string()) return add_strings(a, b);
  if (operation == Arithmetic::add && is_list_or_tuple(a) && a.kind() == b.kind()) {
    const MemoryCharge charge(a.items().size_bytes() + b.items().size_bytes());
    Values items(a.items().begin(), a.items().end());
    items.insert(items.end(), b.items().begin(), b.items().end());
    return Value::list(std::move(items), a.kind());
  }
  if (operation == Arithmetic::multiply) {
    if ((a.is_string() || is_list_or_tuple(a)) && b.is_integer()) return repeat(a, b.as_integer());
    if ((b.is_string() || is_list_or_tuple(b)) && a.is_integer()) return repeat(b, a.as_integer());
  }
  if (operation == Arithmetic::modulo && a.is_string()) return format_with_percent(a.as_text(), b);
  a.check_defined();
  b.check_defined();
  static constexpr std::array kSymbols{"+", "-", "*", "/", "//", "%", "**"};
  fail("{} {} {} has no meaning", a.type_name(), kSymbols.at(static_cast<size_t>(operation)), b.type_name());
}

}  // namespace taper::text::jinja
