#include "text/chat/value.h"

#include <algorithm>
#include <array>
#include <bit>

#include "text/chat/builtins.h"

namespace taper::text::jinja {
namespace {

// About what the allocator and a shared pointer add to a value's own bytes.
constexpr size_t kSharedOverhead = 128;

template <class Contents>
struct Shared {
  Shared(Contents&& contents, size_t bytes)
      : charge(bytes + kSharedOverhead), contents(std::move(contents)) {}
  MemoryCharge charge;
  Contents contents;
  size_t consumed = 0;
};

template <class Contents>
Shared<Contents>& shared_as(const std::shared_ptr<void>& pointer) {
  return *static_cast<Shared<Contents>*>(pointer.get());
}

void check_hashable(const Value& key) {
  check(!key.is(Value::Kind::list) && !key.is(Value::Kind::dict), "a {} cannot be a key", key.type_name());
}

// The place that an index of a slice means, after Python's rules.
int64_t slice_bound(const Value& index, int64_t size, bool backward, int64_t otherwise) {
  if (!index.is_given()) return otherwise;
  const int64_t at = index.as_integer() < 0 ? index.as_integer() + size : index.as_integer();
  return backward ? std::clamp<int64_t>(at, -1, size - 1) : std::clamp<int64_t>(at, 0, size);
}

// Looks for an item alone, and never for a method.
std::optional<Value> find_item(const Value& value, const Value& key) {
  if (value.is(Value::Kind::dict)) {
    const Value* found = find_member(value.members(), key);
    return found ? std::optional(*found) : std::nullopt;
  }
  if (!key.is_integer() || !(value.is_sequence() || value.is_string())) return std::nullopt;
  const int64_t size = length(value);
  const int64_t index = key.as_integer() < 0 ? key.as_integer() + size : key.as_integer();
  if (index < 0 || index >= size) return std::nullopt;
  if (value.is_sequence()) return value.items()[index];
  return get_slice(value, Value::integer(index), Value::integer(index + 1), Value::none());
}

}  // namespace

Value::Value(Text&& text, Kind kind) : kind_(kind) {
  const size_t bytes = 2 * text.size();
  shared_ = std::make_shared<Shared<Text>>(std::move(text), bytes);
}

Value::Value(std::shared_ptr<Object> object, const Value& held)
    : kind_(Kind::object), shared_(std::move(object)) {
  nest(held);
}

Value Value::undefined(const Value& name) {
  Value result;
  if (name.is_string()) result.shared_ = name.shared_;
  return result;
}

Value Value::real(double value) { return {Kind::real, std::bit_cast<int64_t>(value)}; }

void Value::nest(const Value& item) {
  check(item.depth_ < kMaxNesting, "lists and dicts are nested deeper than {} levels", kMaxNesting);
  depth_ = std::max(depth_, static_cast<int16_t>(item.depth_ + 1));
}

Value Value::list(Values items, Kind kind) {
  Value result(kind, 0);
  spend(items.size());
  for (const Value& item : items) result.nest(item);
  const size_t bytes = items.capacity() * sizeof(Value);
  result.shared_ = std::make_shared<Shared<Values>>(std::move(items), bytes);
  return result;
}

Value Value::dict(const Members& members) {
  Value result(Kind::dict, 0);
  Members distinct;
  for (const auto& [key, value] : members) {
    result.nest(key);
    result.nest(value);
    set_member(distinct, key, value);
  }
  const size_t bytes = distinct.capacity() * 2 * sizeof(Value);
  result.shared_ = std::make_shared<Shared<Members>>(std::move(distinct), bytes);
  return result;
}

bool Value::is_same(const Value& other) const {
  return kind_ == other.kind_ && bits_ == other.bits_ && shared_ == other.shared_;
}

int64_t Value::as_integer() const {
  if (!is_integer()) fail_expecting("an integer");
  return bits_;
}

double Value::as_real() const {
  if (!is_number()) fail_expecting("a number");
  return kind_ == Kind::real ? std::bit_cast<double>(bits_) : static_cast<double>(bits_);
}

const Text& Value::as_text() const {
  if (!is_string()) fail_expecting("a string");
  return shared_as<Text>(shared_).contents;
}

std::span<const Value> Value::items() const {
  if (!has_items()) fail_expecting("a list");
  const Shared<Values>& list = shared_as<Values>(shared_);
  return std::span(list.contents).subspan(list.consumed);
}

const Members& Value::members() const {
  if (kind_ != Kind::dict) fail_expecting("a dict");
  return shared_as<Members>(shared_).contents;
}

Object& Value::object() const {
  if (kind_ != Kind::object) fail_expecting("a function");
  return *static_cast<Object*>(shared_.get());
}

void Value::consume(size_t count) const {
  if (kind_ == Kind::generator) shared_as<Values>(shared_).consumed += std::min(count, items().size());
}

std::string Value::type_name() const {
  static constexpr std::array kNames{"Undefined", "no argument", "NoneType",  "bool", "int",
                                     "float",     "str",         "Markup",    "list", "tuple",
                                     "range",     "view",        "generator", "dict"};
  return kind_ == Kind::object ? object().type_name() : kNames.at(static_cast<size_t>(kind_));
}

void Value::check_defined() const {
  if (is_defined()) return;
  if (!shared_) fail("a value is undefined");
  fail("'{}' is undefined", shared_as<Text>(shared_).contents.view());
}

void Value::fail_expecting(std::string_view expected) const {
  check_defined();
  fail("expected {}, not {}", expected, type_name());
}

bool is_true(const Value& value) {
  if (value.is_number()) return value.as_real() != 0;
  if (value.is_string()) return !value.as_text().empty();
  if (value.is(Value::Kind::generator) || value.is(Value::Kind::object)) return true;
  return value.is_given() && length(value) > 0;
}

bool equal(const Value& a, const Value& b) {
  spend();
  if (a.is_integer() && b.is_integer()) return a.as_integer() == b.as_integer();
  if (a.is_number() && b.is_number()) return a.as_real() == b.as_real();
  if (a.is_string() && b.is_string()) {
    if (a.as_text().size() != b.as_text().size()) return false;
    spend(a.as_text().size() / 64);
    return a.as_view() == b.as_view();
  }
  if (a.kind() != b.kind()) return false;
  if (a.is_sequence()) return std::ranges::equal(a.items(), b.items(), equal);
  if (a.is(Value::Kind::view))
    return length(a) == length(b) &&
           std::ranges::all_of(a.items(), [&](const Value& item) { return contains(b, item); });
  if (a.is(Value::Kind::dict))
    return length(a) == length(b) && std::ranges::all_of(a.members(), [&](const auto& member) {
             const Value* other = find_member(b.members(), member.first);
             return other && equal(member.second, *other);
           });
  return !a.is_defined() || a.is_same(b);
}

bool less(const Value& a, const Value& b, bool or_equal) {
  spend();
  const auto compare = [&](const auto& x, const auto& y) { return or_equal ? x <= y : x < y; };
  if (a.is_integer() && b.is_integer()) return compare(a.as_integer(), b.as_integer());
  if (a.is_number() && b.is_number()) return compare(a.as_real(), b.as_real());
  if (a.is_string() && b.is_string()) {
    spend_on_bytes(std::min(a.as_text().size(), b.as_text().size()));
    return compare(a.as_view(), b.as_view());
  }
  a.check_defined();
  b.check_defined();
  check(a.kind() == b.kind() && (a.is(Value::Kind::list) || a.is(Value::Kind::tuple)),
        "{} and {} have no order", a.type_name(), b.type_name());
  const auto [x, y] = std::ranges::mismatch(a.items(), b.items(), equal);
  if (x != a.items().end() && y != b.items().end()) return less(*x, *y, or_equal);
  return compare(length(a), length(b));
}

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) return find_first(container.as_view(), item.as_view()) != kNowhere;
  if (!container.is_defined()) return false;
  if (container.is(Value::Kind::dict)) {
    check_hashable(item);
    return find_member(container.members(), item) != nullptr;
  }
  const std::span<const Value> items = container.items();
  const auto found = std::ranges::find_if(items, [&](const Value& other) { return equal(other, item); });
  container.consume(found - items.begin() + 1);
  return found != items.end();
}

int64_t length(const Value& value) {
  if (value.is_string()) return count_characters(value.as_view());
  if (value.is(Value::Kind::dict)) return std::ssize(value.members());
  if (!value.is_defined()) return 0;
  check(value.has_items() && !value.is(Value::Kind::generator), "{} has no length", value.type_name());
  return std::ssize(value.items());
}

bool is_iterable(const Value& value) {
  return value.has_items() || value.is_string() || value.is(Value::Kind::dict) || !value.is_defined();
}

Value iterate(const Value& value) {
  check(is_iterable(value), "{} is not iterable", value.type_name());
  if (value.has_items() && !value.is(Value::Kind::generator)) return value;
  Values items;
  if (value.is(Value::Kind::generator)) {
    items.assign(value.items().begin(), value.items().end());
    value.consume(items.size());
  } else if (value.is(Value::Kind::dict)) {
    for (const auto& member : value.members()) items.push_back(member.first);
  } else if (value.is_string()) {
    for (size_t at = 0; at < value.as_text().size();) {
      const size_t start = at;
      read_character(value.as_view(), at);
      items.emplace_back(value.as_text().part(start, at));
    }
  }
  return Value::list(std::move(items));
}

const Value* find_member(const Members& members, const Value& key) {
  for (const auto& member : members)
    if (equal(member.first, key)) return &member.second;
  return nullptr;
}

void set_member(Members& members, const Value& key, const Value& value) {
  check_hashable(key);
  const auto found =
      std::ranges::find_if(members, [&](const auto& member) { return equal(member.first, key); });
  if (found == members.end()) {
    members.emplace_back(key, value);
  } else {
    found->second = value;
  }
}

Value get_attribute(const Value& value, const Value& name) {
  value.check_defined();
  if (value.is(Value::Kind::object)) return value.object().attribute(name);
  if (std::optional<Value> method = find_method(value, name)) return *method;
  return find_item(value, name).value_or(Value::undefined(name));
}

Value get_item(const Value& value, const Value& key) {
  value.check_defined();
  if (std::optional<Value> item = find_item(value, key)) return *item;
  return key.is_string() ? get_attribute(value, key) : Value();
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!value.is_sequence() && !value.is_string()) value.fail_expecting("a list or a string");
  const int64_t size = length(value);
  const int64_t stride = step.is_given() ? std::clamp(step.as_integer(), -size - 1, size + 1) : 1;
  check(stride != 0, "a slice's step cannot be zero");
  const bool backward = stride < 0;
  const int64_t first = slice_bound(start, size, backward, backward ? size - 1 : 0);
  const int64_t last = slice_bound(stop, size, backward, backward ? -1 : size);
  if (value.is_string() && stride == 1) {
    const size_t begin = character_offset(value.as_view(), first);
    const size_t count = character_offset(value.as_view().substr(begin), last - first);
    return {value.as_text().part(begin, begin + count), value.kind()};
  }
  const Value all = iterate(value);
  Values items;
  for (int64_t i = first; backward ? i > last : i < last; i += stride) items.push_back(all.items()[i]);
  if (value.is_sequence()) return Value::list(std::move(items), value.kind());
  Text text;
  for (const Value& character : items) text.append(character.as_text());
  return {std::move(text), value.kind()};
}

}  // namespace taper::text::jinja
