#include "text/chat/printing.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace taper::text::jinja {
namespace {

std::string hexadecimal(uint64_t number, size_t digits) {
  std::string text;
  for (; number > 0 || text.size() < digits; number /= 16) text.insert(0, 1, "0123456789abcdef"[number % 16]);
  return text;
}

// Appends the text between quotes. `escape` returns what stands for a character, or nothing to keep it.
template <class Escape>
void print_quoted(const Text& text, std::string_view quote, Text& out, Escape escape) {
  spend(text.size() / 4);
  out.append(quote);
  size_t copied = 0;
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    const std::string escaped = escape(read_character(text.view(), at));
    if (escaped.empty()) continue;
    out.append(text, copied, start).append(escaped, text.is_marked(start));
    copied = at;
  }
  out.append(text, copied).append(quote);
}

void print_string_literal(const Text& text, Text& out) {
  const char quote = text.view().find('\'') != kNowhere && text.view().find('"') == kNowhere ? '"' : '\'';
  print_quoted(text, {&quote, 1}, out, [&](char32_t c) -> std::string {
    if (c == static_cast<char32_t>(quote) || c == '\\') return {'\\', static_cast<char>(c)};
    if (const size_t at = std::u32string_view(U"\n\r\t").find(c); at != kNowhere) return {'\\', "nrt"[at]};
    if (is_printable(c)) return "";
    return c < 0x100     ? "\\x" + hexadecimal(c, 2)
           : c < 0x10000 ? "\\u" + hexadecimal(c, 4)
                         : "\\U" + hexadecimal(c, 8);
  });
}

// Python's repr().
void print_literal(const Value& value, Text& out) {
  std::string_view separator;
  switch (value.kind()) {
    case Value::Kind::undefined:
      out.append("Undefined");
      return;
    case Value::Kind::none:
      out.append("None");
      return;
    case Value::Kind::boolean:
      out.append(is_true(value) ? "True" : "False");
      return;
    case Value::Kind::integer:
      out.append(std::to_string(value.as_integer()));
      return;
    case Value::Kind::real:
      out.append(std::isnan(value.as_real()) ? "nan" : show_number(value.as_real()));
      return;
    case Value::Kind::string:
      return print_string_literal(value.as_text(), out);
    case Value::Kind::markup:
      print_string_literal(value.as_text(), out.append("Markup("));
      out.append(")");
      return;
    case Value::Kind::list:
    case Value::Kind::tuple:
      out.append(value.is(Value::Kind::list) ? "[" : "(");
      for (const Value& item : value.items()) print_literal(item, out.append(std::exchange(separator, ", ")));
      out.append(value.is(Value::Kind::list) ? "]" : length(value) == 1 ? ",)" : ")");
      return;
    case Value::Kind::dict:
      out.append("{");
      for (const auto& [key, item] : value.members()) {
        print_literal(key, out.append(std::exchange(separator, ", ")));
        print_literal(item, out.append(": "));
      }
      out.append("}");
      return;
    default:
      // Python would print the name of a class or an address, which no template can mean.
      fail("a {} cannot be printed{}", value.type_name(), value.has_items() ? ". Add `| list`" : "");
  }
}

class JsonPrinter {
 public:
  JsonPrinter(const JsonStyle& style, Text& out) : style_(style), out_(out) {}

  void print_value(const Value& value, int level) {
    if (value.is_string()) return print_string(value.as_text());
    if (value.is(Value::Kind::dict)) return print_object(value.members(), level);
    if (!value.is(Value::Kind::list) && !value.is(Value::Kind::tuple)) {
      out_.append(scalar(value));
      return;
    }
    out_.append("[");
    const std::span<const Value> items = value.items();
    for (size_t i = 0; i < items.size(); ++i) {
      start_item(i, level + 1);
      print_value(items[i], level + 1);
    }
    if (!items.empty()) start_item(0, level);
    out_.append("]");
  }

 private:
  static std::string scalar(const Value& value) {
    if (value.is(Value::Kind::none)) return "null";
    if (value.is(Value::Kind::boolean)) return is_true(value) ? "true" : "false";
    if (value.is(Value::Kind::integer)) return std::to_string(value.as_integer());
    if (!value.is(Value::Kind::real)) value.fail_expecting("a value that JSON can hold");
    const double number = value.as_real();
    if (std::isfinite(number)) return show_number(number);
    return std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity";
  }

  void print_object(Members members, int level) {
    if (style_.sort_keys)
      std::ranges::stable_sort(members, [](const auto& a, const auto& b) { return less(a.first, b.first); });
    out_.append("{");
    for (size_t i = 0; i < members.size(); ++i) {
      const auto& [key, item] = members[i];
      start_item(i, level + 1);
      print_string(key.is_string() ? key.as_text() : Text(scalar(key)));
      out_.append(style_.key_separator);
      print_value(item, level + 1);
    }
    if (!members.empty()) start_item(0, level);
    out_.append("}");
  }

  void print_string(const Text& text) {
    print_quoted(text, "\"", out_, [&](char32_t c) -> std::string {
      if (const size_t at = std::u32string_view(U"\"\\\b\f\n\r\t").find(c); at != kNowhere)
        return {'\\', "\"\\bfnrt"[at]};
      if (c >= ' ' && (c < 0x7f || !style_.ensure_ascii)) return "";
      if (c < 0x10000) return "\\u" + hexadecimal(c, 4);
      return "\\u" + hexadecimal(0xd800 + ((c - 0x10000) >> 10), 4) + "\\u" +
             hexadecimal(0xdc00 + (c & 0x3ff), 4);
    });
  }

  void start_item(size_t index, int level) {
    if (index > 0) out_.append(style_.item_separator);
    if (style_.indent) out_.append("\n").append_repeated(*style_.indent, level);
  }

  const JsonStyle& style_;
  Text& out_;
};

// What both kinds of pattern can say about one field.
struct FieldFormat {
  char align = 0;  // One of "<>^", or 0 for the type's own.
  char fill = ' ';
  bool zeros = false;
  int64_t width = 0;
  std::optional<int64_t> precision = {};
  char type = 0;
};

std::optional<int64_t> take_number(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  const std::optional<int64_t> number = parse_decimal<int64_t>(digits);
  if (number) text.remove_prefix(digits.size());
  return number;
}

bool take_prefix(std::string_view& text, char prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(1);
  return true;
}

void take_width_and_type(std::string_view& text, FieldFormat& field) {
  field.zeros = take_prefix(text, '0');
  field.width = take_number(text).value_or(0);
  if (take_prefix(text, '.')) field.precision = take_number(text).value_or(0);
  if (text.empty()) return;
  field.type = text[0];
  text.remove_prefix(1);
}

Text field_text(const Value& value, const FieldFormat& field) {
  if (field.type == 'd' || field.type == 'i')
    return Text(value.is_integer() ? std::to_string(value.as_integer())
                                   : show_fixed(std::trunc(value.as_real()) + 0.0, 0));
  if (field.type == 'x') {
    const auto bits = static_cast<uint64_t>(value.as_integer());
    return Text(value.as_integer() < 0 ? "-" + hexadecimal(-bits, 1) : hexadecimal(bits, 1));
  }
  if (field.type == 'f' || field.type == 'g') {
    const int64_t digits = field.precision.value_or(6);
    check(digits <= 100, "a precision of {} is over the limit of 100", digits);
    return Text((field.type == 'f' ? show_fixed : show_digits)(value.as_real(), static_cast<int>(digits)));
  }
  check(
      field.type == 's' || field.type == 'r' || (field.type == 0 && !(field.precision && value.is_number())),
      "Taper formats only with the types s, r, d, x, f and g, a width and a precision");
  Text text;
  (field.type == 'r' ? print_literal : print)(value, text);
  return field.precision ? text.part(0, character_offset(text.view(), *field.precision)) : text;
}

void print_field(const Value& value, const FieldFormat& field, Text& out) {
  const Text text = field_text(value, field);
  if (field.zeros && !field.align && value.is_number() && field.type != 's') {
    const size_t sign = text.view().starts_with('-') ? 1 : 0;
    out.append(text, 0, sign);
    out.append(pad(text.part(sign), field.width - static_cast<int64_t>(sign), Side::left, Text("0")));
    return;
  }
  const int64_t missing = std::max<int64_t>(field.width - count_characters(text.view()), 0);
  const int64_t left = field.align == '<' ? 0 : field.align == '^' ? missing / 2 : missing;
  const Text fill(std::string_view(&field.fill, 1));
  out.append_repeated(fill, left).append(text).append_repeated(fill, missing - left);
}

// `specification` is what follows the colon.
FieldFormat brace_format(std::string_view specification, const Value& value) {
  if (!specification.empty() && !value.is_number() && !value.is_string())
    value.fail_expecting("a number or a string");
  FieldFormat field;
  const size_t align = specification.substr(0, 2).find_last_of("<>^");
  if (align != kNowhere) {
    if (align == 1) field.fill = specification[0];
    field.align = specification[align];
    specification.remove_prefix(align + 1);
  }
  take_width_and_type(specification, field);
  check(specification.empty(), "Taper does not know the format '{}'", to_valid_utf8(specification));
  if (field.zeros && align != 1) field.fill = '0';
  if (!field.align && !value.is_number()) field.align = '<';
  return field;
}

}  // namespace

void print(const Value& value, Text& out) {
  if (value.is_string()) {
    out.append(value.as_text());
  } else if (value.is_defined()) {
    print_literal(value, out);
  }
}

Value stringify(const Value& value) {
  if (value.is_string()) return value;
  Text text;
  print(value, text);
  return text;
}

Text to_json(const Value& value, const JsonStyle& style) {
  Text text;
  JsonPrinter(style, text).print_value(value, 0);
  return text;
}

Text format_with_percent(const Text& pattern, const Value& values) {
  const std::span<const Value> items = values.is(Value::Kind::tuple) ? values.items() : std::span(&values, 1);
  spend(pattern.size() / 4);
  Text out;
  size_t used = 0;
  size_t copied = 0;
  for (size_t at = 0; (at = find_first(pattern.view(), "%", copied)) != kNowhere;) {
    out.append(pattern, copied, at);
    std::string_view rest = pattern.view().substr(at + 1);
    if (take_prefix(rest, '%')) {
      out.append(pattern, at, at + 1);
    } else {
      const bool is_named = take_prefix(rest, '(');
      const Value* value = is_named ? find_member(values.members(), Value::string(take_until(rest, ')')))
                                    : (used < items.size() ? &items[used++] : nullptr);
      check(value != nullptr, "a field of the format has no argument");
      FieldFormat field;
      if (take_prefix(rest, '-')) field.align = '<';
      take_width_and_type(rest, field);
      check(field.type != 0, "the format is incomplete");
      print_field(*value, field, out);
    }
    copied = pattern.size() - rest.size();
  }
  // Python lets anything that can be indexed go unused, because it could have held named fields.
  check(used == items.size() || values.is(Value::Kind::dict) || values.is(Value::Kind::list) ||
            !values.is_defined(),
        "the format has fewer fields than arguments");
  out.append(pattern, copied);
  return out;
}

Text format_with_braces(const Text& pattern, const Arguments& arguments) {
  const std::string_view bytes = pattern.view();
  spend(bytes.size() / 4);
  Text out;
  size_t used = 0;
  size_t copied = 0;
  for (size_t at = 0; (at = bytes.find_first_of("{}", copied)) != kNowhere;) {
    if (at + 1 < bytes.size() && bytes[at + 1] == bytes[at]) {
      out.append(pattern, copied, at + 1);
      copied = at + 2;
      continue;
    }
    const size_t end = bytes.find('}', at);
    check(bytes[at] == '{' && end != kNowhere, "the format has a single brace");
    std::string_view specification = bytes.substr(at + 1, end - at - 1);
    std::string_view conversion = take_until(specification, ':');
    const std::string_view name = take_until(conversion, '!');
    const std::optional<size_t> index = name.empty() ? std::optional(used++) : parse_decimal<size_t>(name);
    const Value* found = !index ? find_member(arguments.named, Value::string(name))
                                : (*index < arguments.positional.size() ? &arguments[*index] : nullptr);
    check(found != nullptr, "the format's field '{}' has no argument", name);
    const Value value = conversion.empty() ? *found : field_text(*found, {.type = conversion[0]});
    print_field(value, brace_format(specification, value), out.append(pattern, copied, at));
    copied = end + 1;
  }
  out.append(pattern, copied);
  return out;
}

}  // namespace taper::text::jinja
