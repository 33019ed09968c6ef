// The methods of strings, lists and dicts.
#include <algorithm>

#include "base/text.h"
#include "text/chat/builtins.h"
#include "text/chat/printing.h"

namespace taper::text::jinja {
namespace {

const Text* optional_text(const Value& argument) {
  return argument.is_given() ? &argument.as_text() : nullptr;
}

Value parts_of(const Text& text, const std::vector<Offsets>& ranges, Value::Kind kind = Value::Kind::list) {
  Values parts;
  for (const Offsets& range : ranges) parts.emplace_back(text.part(range.begin, range.end));
  return Value::list(std::move(parts), kind);
}

template <Side side>
Value strip_method(const Value& self, const Arguments& a) {
  return {strip(self.as_text(), side, optional_text(a[0])), self.kind()};
}

template <Side side>
Value pad_method(const Value& self, const Arguments& a) {
  return pad(self.as_text(), a[0].as_integer(), side, a[1].otherwise(Text(" ")).as_text());
}

template <Side from>
Value split_method(const Value& self, const Arguments& a) {
  const int64_t limit = a[1].otherwise(Value::integer(-1)).as_integer();
  return parts_of(self.as_text(), split(self.as_view(), optional_text(a[0]), limit, from));
}

template <Side from>
Value partition_method(const Value& self, const Arguments& a) {
  const size_t size = self.as_text().size();
  const std::vector<Offsets> parts = split(self.as_view(), &a[0].as_text(), 1, from);
  const size_t edge = from == Side::left ? size : 0;
  const Offsets middle = parts.size() == 2 ? Offsets{parts[0].end, parts[1].begin} : Offsets{edge, edge};
  return parts_of(self.as_text(), {{0, middle.begin}, middle, {middle.end, size}}, Value::Kind::tuple);
}

template <Case to>
Value case_method(const Value& self, const Arguments&) {
  return {change_case(self.as_text(), to), self.kind()};
}

// The part of a string that the arguments `start` and `end` select, and the index of its first character.
struct SearchWindow {
  std::string_view text;
  int64_t start = 0;
  // Python finds nothing, not even an empty string, in a window that ends before it starts.
  bool exists = true;
};

SearchWindow search_window(const Value& self, const Arguments& a) {
  if (!a[1].is_given() && !a[2].is_given()) return {self.as_view()};
  const int64_t size = length(self);
  const auto place = [&](const Value& index, int64_t otherwise) {
    const int64_t at = index.is_given() ? index.as_integer() : otherwise;
    return at < 0 ? std::max<int64_t>(at + size, 0) : at;
  };
  const int64_t start = place(a[1], 0);
  const int64_t end = std::min(place(a[2], size), size);
  const std::string_view rest = self.as_view().substr(character_offset(self.as_view(), start));
  return {rest.substr(0, character_offset(rest, end - start)), start, start <= end};
}

template <Side from, bool must_find>
Value find_method_of_string(const Value& self, const Arguments& a) {
  const SearchWindow window = search_window(self, a);
  const std::string_view wanted = a[0].as_view();
  const size_t at = from == Side::left ? find_first(window.text, wanted) : find_last(window.text, wanted);
  if (window.exists && at != kNowhere)
    return Value::integer(window.start + count_characters(window.text.substr(0, at)));
  check(!must_find, "the substring was not found");
  return Value::integer(-1);
}

template <Side side>
Value has_affix(const Value& self, const Arguments& a) {
  const SearchWindow window = search_window(self, a);
  const auto matches = [&](const Value& affix) {
    const std::string_view wanted = affix.as_view();
    spend_on_bytes(wanted.size());
    return window.exists &&
           (side == Side::left ? window.text.starts_with(wanted) : window.text.ends_with(wanted));
  };
  return Value::boolean(a[0].is(Value::Kind::tuple) ? std::ranges::any_of(a[0].items(), matches)
                                                    : matches(a[0]));
}

Value count_substrings(const Value& self, const Arguments& a) {
  const SearchWindow window = search_window(self, a);
  const Text& wanted = a[0].as_text();
  if (!window.exists) return Value::integer(0);
  return Value::integer(wanted.empty() ? count_characters(window.text) + 1
                                       : std::ssize(split(window.text, &wanted, -1, Side::left)) - 1);
}

int64_t count_characters_if(const Value& self, bool (*predicate)(char32_t)) {
  const std::string_view text = self.as_view();
  spend(text.size() / 2);
  int64_t count = 0;
  for (size_t at = 0; at < text.size();) count += predicate(read_character(text, at)) ? 1 : 0;
  return count;
}

template <bool (*predicate)(char32_t)>
Value consists_of(const Value& self, const Arguments&) {
  return Value::boolean(is_true(self) && count_characters_if(self, predicate) == length(self));
}

template <bool (*wanted)(char32_t), bool (*other)(char32_t)>
Value has_only_case(const Value& self, const Arguments&) {
  return Value::boolean(count_characters_if(self, wanted) > 0 && count_characters_if(self, other) == 0);
}

bool is_letter_or_decimal(char32_t character) { return is_letter(character) || is_decimal(character); }

Value join_method(const Value& self, const Arguments& a) {
  const Value all = iterate(a[0]);
  Text joined;
  for (size_t i = 0; i < all.items().size(); ++i) {
    if (i > 0) joined.append(self.as_text());
    joined.append(all.items()[i].as_text());
  }
  return joined;
}

Value fill_with_zeros(const Value& self, const Arguments& a) {
  const Text& text = self.as_text();
  const int sign = text.view().starts_with('-') || text.view().starts_with('+') ? 1 : 0;
  const int64_t width = std::max<int64_t>(a[0].as_integer(), 0) - sign;
  return text.part(0, sign).append(pad(text.part(sign), width, Side::left, Text("0")));
}

constexpr Builtin kStringMethods[]{
  {"capitalize", "", case_method<Case::capitalized>},
  {"center", "width fillchar?", pad_method<Side::both>},
  {"count", "sub start? end?", count_substrings},
  {"endswith", "suffix start? end?", has_affix<Side::right>},
  {"find", "sub start? end?", find_method_of_string<Side::left, false>},
  {"format", "*",
   [](const Value& self, const Arguments& a) -> Value { return format_with_braces(self.as_text(), a); }},
  {"index", "sub start? end?", find_method_of_string<Side::left, true>},
  {"isalnum", "", consists_of<is_letter_or_decimal>},
  {"isalpha", "", consists_of<is_letter>},
  {"isdecimal", "", consists_of<is_decimal>},
  {"isdigit", "", consists_of<is_decimal>},
  {"islower", "", has_only_case<is_lower, is_upper>},
  {"isspace", "", consists_of<is_space>},
  {"isupper", "", has_only_case<is_upper, is_lower>},
  {"join", "iterable", join_method},
  {"ljust", "width fillchar?", pad_method<Side::right>},
  {"lower", "", case_method<Case::lower>},
  {"lstrip", "chars?", strip_method<Side::left>},
  {"partition", "sep", partition_method<Side::left>},
  {"removeprefix", "prefix",
   [](const Value& self, const Arguments& a) -> Value {
     spend_on_bytes(a[0].as_view().size());
     return self.as_text().part(self.as_view().starts_with(a[0].as_view()) ? a[0].as_view().size() : 0);
   }},
  {"removesuffix", "suffix",
   [](const Value& self, const Arguments& a) -> Value {
     const size_t cut = self.as_view().ends_with(a[0].as_view()) ? a[0].as_view().size() : 0;
     spend_on_bytes(cut);
     return self.as_text().part(0, self.as_view().size() - cut);
   }},
  {"replace", "old new count?",
   [](const Value& self, const Arguments& a) -> Value {
     return replace(self.as_text(), a[0].as_view(), a[1].as_text(),
                    a[2].otherwise(Value::integer(-1)).as_integer());
   }},
  {"rfind", "sub start? end?", find_method_of_string<Side::right, false>},
  {"rindex", "sub start? end?", find_method_of_string<Side::right, true>},
  {"rjust", "width fillchar?", pad_method<Side::left>},
  {"rpartition", "sep", partition_method<Side::right>},
  {"rsplit", "sep? maxsplit?", split_method<Side::right>},
  {"rstrip", "chars?", strip_method<Side::right>},
  {"split", "sep? maxsplit?", split_method<Side::left>},
  {"splitlines", "keepends?",
   [](const Value& self, const Arguments& a) {
     return parts_of(self.as_text(), split_lines(self.as_view(), is_true(a[0])));
   }},
  {"startswith", "prefix start? end?", has_affix<Side::left>},
  {"strip", "chars?", strip_method<Side::both>},
  {"title", "", case_method<Case::title>},
  {"upper", "", case_method<Case::upper>},
  {"zfill", "width", fill_with_zeros},
};

Value copy_method(const Value& self, const Arguments&) { return self; }

constexpr Builtin kListMethods[]{
  {"copy", "", copy_method},
  {"count", "value",
   [](const Value& self, const Arguments& a) {
     return Value::integer(
         std::ranges::count_if(self.items(), [&](const Value& item) { return equal(item, a[0]); }));
   }},
  {"index", "value",
   [](const Value& self, const Arguments& a) {
     const auto found =
         std::ranges::find_if(self.items(), [&](const Value& item) { return equal(item, a[0]); });
     check(found != self.items().end(), "the value is not in the list");
     return Value::integer(found - self.items().begin());
   }},
};

template <Value Members::value_type::* part>
Value view_method(const Value& self, const Arguments&) {
  Values items;
  for (const auto& member : self.members()) items.push_back(member.*part);
  return Value::list(std::move(items), Value::Kind::view);
}

constexpr Builtin kDictMethods[]{
  {"copy", "", copy_method},
  {"get", "key default?",
   [](const Value& self, const Arguments& a) {
     return contains(self, a[0]) ? *find_member(self.members(), a[0]) : a[1].otherwise(Value::none());
   }},
  {"items", "",
   [](const Value& self, const Arguments&) { return Value::list(pairs_of(self), Value::Kind::view); }},
  {"keys", "", view_method<&Members::value_type::first>},
  {"values", "", view_method<&Members::value_type::second>},
};

// The sandbox makes these undefined, so a template may name them on a path that it never takes.
constexpr std::string_view kChangingMethods[]{"append", "clear",   "extend",     "insert", "pop",   "popitem",
                                              "remove", "reverse", "setdefault", "sort",   "update"};

}  // namespace

void check_method_name(std::string_view name) {
  const bool is_of_loop = name == "cycle" || name == "changed";
  check(is_of_loop || find_builtin(kStringMethods, name) || find_builtin(kListMethods, name) ||
            find_builtin(kDictMethods, name) || std::ranges::count(kChangingMethods, name) > 0,
        "Taper does not know the method '{}'", name);
}

std::optional<Value> find_method(const Value& self, const Value& name) {
  std::span<const Builtin> table;
  if (self.is_string()) table = kStringMethods;
  if (self.is_sequence()) table = kListMethods;
  if (self.is(Value::Kind::dict)) table = kDictMethods;
  const Builtin* method = find_builtin(table, name.as_view());
  return method ? std::optional(bind_builtin(*method, self)) : std::nullopt;
}

}  // namespace taper::text::jinja
