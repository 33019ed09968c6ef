// Calling a builtin, and the global functions.
#include "text/chat/builtins.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>

#include "base/platform/local_time.h"
#include "base/text.h"
#include "text/chat/printing.h"

namespace taper::text::jinja {
namespace {

class BoundBuiltin : public Object {
 public:
  BoundBuiltin(const Builtin& builtin, Value self) : builtin_(builtin), self_(std::move(self)) {}
  std::string type_name() const override { return "function"; }
  Value call(const Arguments& arguments) override { return builtin_.call(self_, arguments); }

 private:
  MemoryCharge charge_{2 * sizeof(BoundBuiltin)};
  const Builtin& builtin_;
  Value self_;
};

// Gives nothing on its first call, and the separator on later ones.
class Joiner : public Object {
 public:
  explicit Joiner(Value separator) : separator_(std::move(separator)) {}
  std::string type_name() const override { return "Joiner"; }
  Value call(const Arguments&) override {
    return std::exchange(is_used_, true) ? separator_ : Value::string("");
  }

 private:
  MemoryCharge charge_{sizeof(Joiner)};
  Value separator_;
  bool is_used_ = false;
};

Value make_range(const Value&, const Arguments& a) {
  constexpr size_t kMaxRange = 100'000;  // As in Jinja's sandbox.
  const int64_t stop = a[1].otherwise(a[0]).as_integer();
  const int64_t step = a[2].otherwise(Value::integer(1)).as_integer();
  check(step != 0, "a range's step cannot be zero");
  Values items;
  for (int64_t i = a[1].is_given() ? a[0].as_integer() : 0; step > 0 ? i < stop : i > stop;) {
    check(items.size() < kMaxRange, "a range has more than {} items", kMaxRange);
    items.push_back(Value::integer(i));
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value::list(std::move(items), Value::Kind::range);
}

// Python leaves the names of days and months in English unless a program asks otherwise, as C does.
Value format_local_time(const Value&, const Arguments& a) {
  const Text& pattern = a[0].as_text();
  check(pattern.size() <= 1000, "the format of strftime_now is longer than 1000 bytes");
  spend(1000);
  const auto now = std::chrono::system_clock::now();
  const std::time_t seconds = std::chrono::system_clock::to_time_t(now);
  const std::tm local = platform::local_time(seconds);
  // Python fills in the microseconds itself, and its local time has no zone.
  const int64_t microseconds = now.time_since_epoch() / std::chrono::microseconds(1) % 1'000'000;
  const std::string_view bytes = pattern.view();
  std::string rest;
  for (size_t at = 0; at < bytes.size(); ++at) {
    const std::string_view field = bytes.substr(at, bytes[at] == '%' ? 2 : 1);
    if (field == "%f") rest += std::to_string(1'000'000 + microseconds).substr(1);
    if (field != "%f" && field != "%z" && field != "%Z") rest += field;
    at += field.size() - 1;
  }
  std::string text(16'384, '\0');
  text.resize(std::strftime(text.data(), text.size(), rest.c_str(), &local));
  return Text(to_valid_utf8(text), !pattern.marked_ranges().empty());
}

constexpr Builtin kFunctions[]{
  {"dict", "*", [](const Value&, const Arguments& a) { return Value::dict(members_of(a)); }},
  {"joiner", "sep?",
   [](const Value&, const Arguments& a) {
     return Value(std::make_shared<Joiner>(stringify(a[0].otherwise(Text(", ")))));
   }},
  {"raise_exception", "message",
   [](const Value&, const Arguments& a) -> Value { fail("{}", stringify(a[0]).as_view()); }},
  {"range", "start stop? step?", make_range},
  {"strftime_now", "format", format_local_time},
};

}  // namespace

Value Builtin::call(const Value& self, const Arguments& arguments) const {
  spend();
  const size_t given = arguments.positional.size();
  if (parameters == "*" || (parameters.empty() && given == 0 && arguments.named.empty()))
    return function(self, arguments);
  Arguments bound{arguments.positional};
  size_t count = 0;
  size_t named = 0;
  for (std::string_view rest = parameters; !rest.empty(); ++count) {
    std::string_view parameter = take_until(rest, ' ');
    if (count < given) continue;
    const bool is_optional = parameter.ends_with('?');
    if (is_optional) parameter.remove_suffix(1);
    const Value* found =
        arguments.named.empty() ? nullptr : find_member(arguments.named, Value::string(parameter));
    check(found || is_optional, "'{}' needs the argument '{}'", name, parameter);
    bound.positional.push_back(found ? *found : Value::absent());
    if (found) ++named;
  }
  check(given <= count && named == arguments.named.size(), "'{}' got an argument that it does not take",
        name);
  return function(self, bound);
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

Value bind_builtin(const Builtin& builtin, const Value& self) {
  return Value(std::make_shared<BoundBuiltin>(builtin, self), self);
}

Value find_function(const Value& name) {
  const Builtin* function = find_builtin(kFunctions, name.as_view());
  return function ? bind_builtin(*function, {}) : Value::undefined(name);
}

Members members_of(const Arguments& arguments) {
  check(arguments.positional.size() <= 1, "a dict is made of at most one dict or list of pairs");
  Members members;
  for (const Value& source : arguments.positional) {
    source.check_defined();
    const Value pairs = source.is(Value::Kind::dict) ? Value::list(pairs_of(source)) : iterate(source);
    for (const Value& item : pairs.items()) {
      const Value pair = iterate(item);
      check(length(pair) == 2, "a dict is made of pairs, not of {} values", length(pair));
      set_member(members, pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [key, value] : arguments.named) set_member(members, key, value);
  return members;
}

Values pairs_of(const Value& dict) {
  Values pairs;
  for (const auto& [key, value] : dict.members())
    pairs.push_back(Value::list({key, value}, Value::Kind::tuple));
  return pairs;
}

}  // namespace taper::text::jinja
