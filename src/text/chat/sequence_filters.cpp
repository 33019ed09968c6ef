// Jinja's filters of lists and dicts.
#include <algorithm>

#include "base/text.h"
#include "text/chat/builtins.h"
#include "text/chat/printing.h"

namespace taper::text::jinja {
namespace {

Values copy_items(const Value& iterable) {
  const Value all = iterate(iterable);
  spend(all.items().size());
  return {all.items().begin(), all.items().end()};
}

// Follows a path such as "function.name" or "calls.0". Without a path, it returns the item itself.
Value follow_path(Value item, const Value& path, const Value& fallback = Value::none()) {
  if (!path.is_given()) return item;
  const auto step = [&](const Value& key) {
    item = get_item(item, key);
    if (!item.is_defined() && fallback.is_given()) item = fallback;
  };
  if (!path.is_string()) {
    step(path);
    return item;
  }
  std::string_view rest = path.as_view();
  do {
    const std::string_view part = take_until(rest, '.');
    const std::optional<uint32_t> index = parse_decimal<uint32_t>(part);
    step(index ? Value::integer(*index) : Value::string(part));
  } while (!rest.empty());
  return item;
}

Value sort_key(const Value& item, const Value& case_sensitive, const Value& path) {
  const Value key = follow_path(item, path);
  return key.is_string() && !is_true(case_sensitive) ? change_case(key.as_text(), Case::lower) : key;
}

// Takes pairs of a key and an item, and returns the items.
Value sorted_by_key(Members pairs, bool reverse) {
  std::ranges::stable_sort(pairs, [&](const auto& a, const auto& b) {
    // Equal keys need no order, so that a list of equal dicts or of Nones can be sorted.
    return !equal(a.first, b.first) && (reverse ? less(b.first, a.first) : less(a.first, b.first));
  });
  Values items;
  for (const auto& pair : pairs) items.push_back(pair.second);
  return Value::list(std::move(items));
}

Value sort_filter(const Value& self, const Arguments& a) {
  Values paths{a[2]};
  if (a[2].is_string()) {
    paths.clear();
    for (std::string_view rest = a[2].as_view(); !rest.empty();)
      paths.push_back(Value::string(take_until(rest, ',')));
  }
  Members pairs;
  for (const Value& item : copy_items(self)) {
    Values keys;
    for (const Value& path : paths) keys.push_back(sort_key(item, a[1], path));
    pairs.emplace_back(Value::list(std::move(keys)), item);
  }
  return sorted_by_key(std::move(pairs), is_true(a[0]));
}

Value dictsort_filter(const Value& self, const Arguments& a) {
  const std::string_view by = a[1].is_given() ? a[1].as_view() : "key";
  check(by == "key" || by == "value", "'dictsort' sorts by 'key' or by 'value'");
  Members pairs;
  for (const Value& item : pairs_of(self))
    pairs.emplace_back(sort_key(item, a[0], Value::integer(by == "key" ? 0 : 1)), item);
  return sorted_by_key(std::move(pairs), is_true(a[2]));
}

Value unique_filter(const Value& self, const Arguments& a) {
  Members seen;
  Values items;
  for (const Value& item : copy_items(self)) {
    set_member(seen, sort_key(item, a[0], a[1]), {});
    if (seen.size() > items.size()) items.push_back(item);
  }
  return Value::list(std::move(items), Value::Kind::generator);
}

template <bool greatest>
Value extreme_filter(const Value& self, const Arguments& a) {
  Value best;
  std::optional<Value> best_key;
  for (const Value& item : copy_items(self)) {
    const Value key = sort_key(item, a[0], a[1]);
    if (best_key && !(greatest ? less(*best_key, key) : less(key, *best_key))) continue;
    best = item;
    best_key = key;
  }
  return best;
}

// The arguments that a filter passes on, after its own first `count`.
Arguments arguments_after(const Arguments& a, size_t count) {
  spend(a.positional.size() + a.named.size());
  return {Values(a.positional.begin() + count, a.positional.end()), a.named};
}

Value map_filter(const Value& self, const Arguments& a) {
  if (!is_true(self)) return Value::list({}, Value::Kind::generator);
  Values items = copy_items(self);
  if (a.positional.empty()) {
    const Value* path = find_member(a.named, Value::string("attribute"));
    const Value* fallback = find_member(a.named, Value::string("default"));
    check(path && a.named.size() == (fallback ? 2 : 1), "'map' takes a filter, or 'attribute' and 'default'");
    for (Value& item : items) item = follow_path(item, *path, fallback ? *fallback : Value::none());
  } else {
    const Builtin& filter = find_filter(a[0].as_view());
    check(a.positional.size() <= 16, "'map' takes at most 16 arguments");
    const Arguments rest = arguments_after(a, 1);
    for (Value& item : items) item = filter.call(item, rest);
  }
  return Value::list(std::move(items), Value::Kind::generator);
}

template <bool kept, bool by_attribute>
Value select_filter(const Value& self, const Arguments& a) {
  if (!is_true(self)) return Value::list({}, Value::Kind::generator);
  constexpr size_t kTestPlace = by_attribute ? 1 : 0;
  check(!by_attribute || !a.positional.empty(), "the name of the attribute is missing");
  const Builtin* test = a.positional.size() > kTestPlace ? &find_test(a[kTestPlace].as_view()) : nullptr;
  const Arguments rest = arguments_after(a, test ? kTestPlace + 1 : kTestPlace);
  Values items;
  for (const Value& item : copy_items(self)) {
    const Value subject = by_attribute ? follow_path(item, a[0]) : item;
    if (is_true(test ? test->call(subject, rest) : subject) == kept) items.push_back(item);
  }
  return Value::list(std::move(items), Value::Kind::generator);
}

Value join_filter(const Value& self, const Arguments& a) {
  const Value separator = stringify(a[0].otherwise(Text()));
  Text joined;
  bool is_first = true;
  for (const Value& item : copy_items(self)) {
    if (!std::exchange(is_first, false)) joined.append(separator.as_text());
    print(follow_path(item, a[1]), joined);
  }
  return joined;
}

Value first_filter(const Value& self, const Arguments&) {
  if (self.is_string()) return get_item(self, Value::integer(0));
  const Value all = self.has_items() ? self : iterate(self);
  Value first = all.items().empty() ? Value() : all.items().front();
  all.consume(1);
  return first;
}

Value last_filter(const Value& self, const Arguments&) {
  if (self.is_string()) return get_item(self, Value::integer(-1));
  return length(self) == 0 ? Value() : iterate(self).items().back();
}

Value reverse_filter(const Value& self, const Arguments&) {
  if (self.is_string()) return get_slice(self, Value::none(), Value::none(), Value::integer(-1));
  Values items = copy_items(self);
  std::ranges::reverse(items);
  return Value::list(std::move(items),
                     self.is(Value::Kind::generator) ? Value::Kind::list : Value::Kind::generator);
}

Value batch_filter(const Value& self, const Arguments& a) {
  const int64_t size = a[0].as_integer();
  check(size > 0, "'batch' needs a positive size, not {}", size);
  const Value all = Value::list(copy_items(self));
  Values batches;
  for (int64_t start = 0; start < length(all); start += std::min(size, length(all))) {
    const int64_t count = std::min(size, length(all) - start);
    Value batch = get_slice(all, Value::integer(start), Value::integer(start + count), Value::none());
    if (a[1].is_given())
      batch = compute(Arithmetic::add, batch,
                      compute(Arithmetic::multiply, Value::list({a[1]}), Value::integer(size - count)));
    batches.push_back(batch);
  }
  return Value::list(std::move(batches), Value::Kind::generator);
}

Value length_filter(const Value& self, const Arguments&) { return Value::integer(length(self)); }

constexpr Builtin kSequenceFilters[]{
  {"batch", "linecount fill_with?", batch_filter},
  {"count", "", length_filter},
  {"dictsort", "case_sensitive? by? reverse?", dictsort_filter},
  {"first", "", first_filter},
  {"items", "",
   [](const Value& self, const Arguments&) {
     return Value::list(self.is_defined() ? pairs_of(self) : Values(), Value::Kind::generator);
   }},
  {"join", "d? attribute?", join_filter},
  {"last", "", last_filter},
  {"length", "", length_filter},
  {"list", "", [](const Value& self, const Arguments&) { return Value::list(copy_items(self)); }},
  {"map", "*", map_filter},
  {"max", "case_sensitive? attribute?", extreme_filter<true>},
  {"min", "case_sensitive? attribute?", extreme_filter<false>},
  {"reject", "*", select_filter<false, false>},
  {"rejectattr", "*", select_filter<false, true>},
  {"reverse", "", reverse_filter},
  {"select", "*", select_filter<true, false>},
  {"selectattr", "*", select_filter<true, true>},
  {"sort", "reverse? case_sensitive? attribute?", sort_filter},
  {"sum", "attribute? start?",
   [](const Value& self, const Arguments& a) {
     Value sum = a[1].otherwise(Value::integer(0));
     for (const Value& item : copy_items(self)) sum = compute(Arithmetic::add, sum, follow_path(item, a[0]));
     return sum;
   }},
  {"unique", "case_sensitive? attribute?", unique_filter},
};

}  // namespace

std::span<const Builtin> sequence_filters() { return kSequenceFilters; }

}  // namespace taper::text::jinja
