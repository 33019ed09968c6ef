// Jinja's filters of single values, and its tests.
#include <cmath>

#include "base/text.h"
#include "text/chat/builtins.h"
#include "text/chat/printing.h"

namespace taper::text::jinja {
namespace {

template <Case to>
Value case_filter(const Value& self, const Arguments&) {
  return {change_case(stringify(self).as_text(), to), self.is_string() ? self.kind() : Value::Kind::string};
}

Value default_filter(const Value& self, const Arguments& a) {
  return !self.is_defined() || (is_true(a[1]) && !is_true(self)) ? a[0].otherwise(Text()) : self;
}

Value escape_filter(const Value& self, const Arguments&) {
  return self.is(Value::Kind::markup) ? self
                                      : Value(escape_html(stringify(self).as_text()), Value::Kind::markup);
}

// An indentation is given as a string or as a number of spaces.
Text indentation(const Value& width) {
  return width.is_string() ? width.as_text() : Text().append_repeated(Text(" "), width.as_integer());
}

Value indent_filter(const Value& self, const Arguments& a) {
  const Text indent = indentation(a[0].otherwise(Value::integer(4)));
  Text text = self.as_text();
  text.append("\n");
  Text result;
  bool is_first = true;
  for (const Offsets& line : split_lines(text.view(), false)) {
    if (!is_first) result.append("\n");
    if (is_first ? is_true(a[1]) : is_true(a[2]) || line.end > line.begin) result.append(indent);
    result.append(text, line.begin, line.end);
    is_first = false;
  }
  return {std::move(result), self.kind()};
}

Value tojson_filter(const Value& self, const Arguments& a) {
  JsonStyle style{.ensure_ascii = is_true(a[0]), .sort_keys = is_true(a[3])};
  // Python does not look at the indent if the value is a string.
  if (a[1].is_given() && !self.is_string()) {
    style.indent = indentation(a[1]);
    style.item_separator = Text(",");
  }
  if (a[2].is_given()) {
    const Value separators = iterate(a[2]);
    check(length(separators) == 2, "tojson takes two separators, not {}", length(separators));
    style.item_separator = separators.items()[0].as_text();
    style.key_separator = separators.items()[1].as_text();
  }
  return to_json(self, style);
}

// The text of a number as std::from_chars takes it.
std::string number_text(const Value& text) {
  std::string digits = replace_all(strip(text.as_text(), Side::both).view(), "_", "");
  spend(digits.size());
  return digits.starts_with('+') && !digits.starts_with("+-") ? digits.substr(1) : digits;
}

std::optional<double> to_real(const Value& value) {
  value.check_defined();
  if (value.is_number()) return value.as_real();
  return value.is_string() ? parse_decimal<double>(number_text(value)) : std::nullopt;
}

Value int_filter(const Value& self, const Arguments& a) {
  check(!a[1].is_given() || a[1].as_integer() == 10, "Taper's filter 'int' reads only the base 10");
  if (self.is_integer()) return Value::integer(self.as_integer());
  if (self.is_string())
    if (const std::optional<int64_t> whole = parse_decimal<int64_t>(number_text(self)))
      return Value::integer(*whole);
  const std::optional<double> real = to_real(self);
  if (!real || !std::isfinite(*real)) return a[0].otherwise(Value::integer(0));
  check(std::abs(*real) < 0x1p63, "an integer does not fit in 64 bits");
  return Value::integer(static_cast<int64_t>(*real));
}

Value round_filter(const Value& self, const Arguments& a) {
  const int64_t digits = a[0].otherwise(Value::integer(0)).as_integer();
  check(digits >= 0 && digits <= 100, "Taper's filter 'round' takes a precision from 0 to 100, not {}",
        digits);
  const std::string_view method = a[1].is_given() ? a[1].as_view() : "common";
  if (method == "common") {
    if (self.is_integer()) return Value::integer(self.as_integer());
    return Value::real(
        parse_decimal<double>(show_fixed(self.as_real(), static_cast<int>(digits))).value_or(self.as_real()));
  }
  check(method == "ceil" || method == "floor", "'round' takes the method common, ceil or floor");
  const double scale = std::pow(10.0, digits);
  const double scaled = self.as_real() * scale;
  // Python rounds to an integer here, which has no negative zero.
  return Value::real(((method == "ceil" ? std::ceil(scaled) : std::floor(scaled)) + 0.0) / scale);
}

Value truncate_filter(const Value& self, const Arguments& a) {
  const int64_t limit = a[0].otherwise(Value::integer(255)).as_integer();
  const Value end = a[2].otherwise(Text("..."));
  const int64_t leeway = a[3].is_given() ? a[3].as_integer() : 5;
  check(limit >= length(end) && leeway >= 0,
        "'truncate' needs a length that holds its end, and no negative leeway");
  if (length(self) - leeway <= limit) return self;
  const size_t cut = character_offset(self.as_view(), limit - length(end));
  const size_t space = is_true(a[1]) ? kNowhere : self.as_view().substr(0, cut).rfind(' ');
  return self.as_text().part(0, std::min(cut, space)).append(end.as_text());
}

Value count_words(const Value& self, const Arguments&) {
  const Value text = stringify(self);
  spend(text.as_view().size() / 2);
  int64_t words = 0;
  bool is_in_word = false;
  for (size_t at = 0; at < text.as_view().size();) {
    const char32_t c = read_character(text.as_view(), at);
    const bool was_in_word = std::exchange(is_in_word, c == '_' || is_letter(c) || is_decimal(c));
    if (is_in_word && !was_in_word) ++words;
  }
  return Value::integer(words);
}

Value negate(const Value& self, const Arguments&) {
  return self.is_integer() ? compute(Arithmetic::subtract, Value::integer(0), self)
                           : Value::real(-self.as_real());
}

Value keep_sign(const Value& self, const Arguments&) {
  return self.is_integer() ? Value::integer(self.as_integer()) : Value::real(self.as_real());
}

constexpr Builtin kValueFilters[]{
  // The parser makes these two of the unary operators.
  {"+", "", keep_sign},
  {"-", "", negate},
  {"abs", "",
   [](const Value& self, const Arguments& a) {
     return (std::signbit(self.as_real()) ? negate : keep_sign)(self, a);
   }},
  {"attr", "name",
   [](const Value& self, const Arguments& a) {
     self.check_defined();
     if (self.is(Value::Kind::object)) return self.object().attribute(a[0]);
     return find_method(self, a[0]).value_or(Value::undefined(a[0]));
   }},
  {"capitalize", "", case_filter<Case::capitalized>},
  {"center", "width?",
   [](const Value& self, const Arguments& a) -> Value {
     return pad(stringify(self).as_text(), a[0].otherwise(Value::integer(80)).as_integer(), Side::both);
   }},
  {"d", "default_value? boolean?", default_filter},
  {"default", "default_value? boolean?", default_filter},
  {"e", "", escape_filter},
  {"escape", "", escape_filter},
  {"float", "default?",
   [](const Value& self, const Arguments& a) {
     const std::optional<double> real = to_real(self);
     return real ? Value::real(*real) : a[0].otherwise(Value::real(0));
   }},
  {"format", "*",
   [](const Value& self, const Arguments& a) -> Value {
     check(a.named.empty() || a.positional.empty(),
           "'format' takes arguments by position or by name, not both");
     return format_with_percent(stringify(self).as_text(), a.named.empty()
                                                               ? Value::list(a.positional, Value::Kind::tuple)
                                                               : Value::dict(a.named));
   }},
  {"indent", "width? first? blank?", indent_filter},
  {"int", "default? base?", int_filter},
  {"lower", "", case_filter<Case::lower>},
  {"replace", "old new count?",
   [](const Value& self, const Arguments& a) -> Value {
     return replace(stringify(self).as_text(), stringify(a[0]).as_view(), stringify(a[1]).as_text(),
                    a[2].is_given() ? a[2].as_integer() : -1);
   }},
  {"round", "precision? method?", round_filter},
  {"safe", "",
   [](const Value& self, const Arguments&) {
     return Value(stringify(self).as_text().part(0), Value::Kind::markup);
   }},
  {"string", "", [](const Value& self, const Arguments&) { return stringify(self); }},
  {"title", "",
   [](const Value& self, const Arguments&) -> Value {
     return change_case(stringify(self).as_text(), Case::title_of_jinja);
   }},
  {"tojson", "ensure_ascii? indent? separators? sort_keys?", tojson_filter},
  {"trim", "chars?",
   [](const Value& self, const Arguments& a) {
     const Value text = stringify(self);
     return Value(strip(text.as_text(), Side::both, a[0].is_given() ? &a[0].as_text() : nullptr),
                  text.kind());
   }},
  {"truncate", "length? killwords? end? leeway?", truncate_filter},
  {"upper", "", case_filter<Case::upper>},
  {"wordcount", "", count_words},
};

template <Value::Kind kind>
Value is_of_kind(const Value& self, const Arguments&) {
  return Value::boolean(self.is(kind));
}

template <bool wanted>
Value is_equal(const Value& self, const Arguments& a) {
  return Value::boolean(equal(self, a[0]) == wanted);
}

template <bool or_equal>
Value is_less(const Value& self, const Arguments& a) {
  return Value::boolean(less(self, a[0], or_equal));
}

template <bool or_equal>
Value is_greater(const Value& self, const Arguments& a) {
  return Value::boolean(less(a[0], self, or_equal));
}

template <bool wanted>
Value is_contained(const Value& self, const Arguments& a) {
  return Value::boolean(contains(a[0], self) == wanted);
}

template <bool wanted>
Value is_boolean(const Value& self, const Arguments&) {
  return Value::boolean(self.is_same(Value::boolean(wanted)));
}

Value has_remainder(const Value& self, const Value& divisor, int64_t remainder) {
  return Value::boolean(equal(compute(Arithmetic::modulo, self, divisor), Value::integer(remainder)));
}

Value ask_string(const Value& self, std::string_view method) {
  return get_attribute(stringify(self), Value::string(method)).object().call({});
}

constexpr Builtin kTests[]{
  // The parser makes tests of the comparison operators too.
  {"==", "other", is_equal<true>},
  {"!=", "other", is_equal<false>},
  {"<", "other", is_less<false>},
  {"<=", "other", is_less<true>},
  {">", "other", is_greater<false>},
  {">=", "other", is_greater<true>},
  {"not in", "seq", is_contained<false>},
  {"boolean", "", is_of_kind<Value::Kind::boolean>},
  {"callable", "",
   [](const Value& self, const Arguments&) {
     return Value::boolean(!self.is_defined() ||
                           (self.is(Value::Kind::object) && self.object().is_callable()));
   }},
  {"defined", "", [](const Value& self, const Arguments&) { return Value::boolean(self.is_defined()); }},
  {"divisibleby", "num", [](const Value& self, const Arguments& a) { return has_remainder(self, a[0], 0); }},
  {"eq", "other", is_equal<true>},
  {"equalto", "other", is_equal<true>},
  {"escaped", "", is_of_kind<Value::Kind::markup>},
  {"even", "", [](const Value& self, const Arguments&) { return has_remainder(self, Value::integer(2), 0); }},
  {"false", "", is_boolean<false>},
  {"float", "", is_of_kind<Value::Kind::real>},
  {"ge", "other", is_greater<true>},
  {"greaterthan", "other", is_greater<false>},
  {"gt", "other", is_greater<false>},
  {"in", "seq", is_contained<true>},
  {"integer", "", is_of_kind<Value::Kind::integer>},
  {"iterable", "", [](const Value& self, const Arguments&) { return Value::boolean(is_iterable(self)); }},
  {"le", "other", is_less<true>},
  {"lessthan", "other", is_less<false>},
  {"lower", "", [](const Value& self, const Arguments&) { return ask_string(self, "islower"); }},
  {"lt", "other", is_less<false>},
  {"mapping", "", is_of_kind<Value::Kind::dict>},
  {"ne", "other", is_equal<false>},
  {"none", "", is_of_kind<Value::Kind::none>},
  {"number", "", [](const Value& self, const Arguments&) { return Value::boolean(self.is_number()); }},
  {"odd", "", [](const Value& self, const Arguments&) { return has_remainder(self, Value::integer(2), 1); }},
  {"sameas", "other",
   [](const Value& self, const Arguments& a) {
     return Value::boolean(self.is_defined() && self.is_same(a[0]));
   }},
  {"sequence", "",
   [](const Value& self, const Arguments&) {
     return Value::boolean(self.has_items() ? self.is_sequence() : is_iterable(self));
   }},
  {"string", "", [](const Value& self, const Arguments&) { return Value::boolean(self.is_string()); }},
  {"true", "", is_boolean<true>},
  {"undefined", "", is_of_kind<Value::Kind::undefined>},
  {"upper", "", [](const Value& self, const Arguments&) { return ask_string(self, "isupper"); }},
};

}  // namespace

const Builtin& find_filter(std::string_view name) {
  const Builtin* filter = find_builtin(kValueFilters, name);
  if (!filter) filter = find_builtin(sequence_filters(), name);
  if (!filter) fail("Taper does not know the filter '{}'", name);
  return *filter;
}

const Builtin& find_test(std::string_view name) {
  const Builtin* test = find_builtin(kTests, name);
  if (!test) fail("Taper does not know the test '{}'", name);
  return *test;
}

}  // namespace taper::text::jinja
