// The values that a template computes with. They behave as Python's do in Jinja's immutable sandbox.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "text/chat/marked_text.h"

namespace taper::text::jinja {

class Value;
class Object;
using Values = std::vector<Value>;
using Members = std::vector<std::pair<Value, Value>>;

// Copies are cheap, because a string, a list or a dict never changes and is shared.
class Value {
 public:
  enum class Kind : uint8_t {
    undefined,
    // A parameter for which a call gave no argument. No template sees one.
    absent,
    none,
    boolean,
    integer,
    real,
    string,
    // The result of the filters `safe` and `escape`. A string that is added to it gets escaped.
    markup,
    list,
    tuple,
    range,
    // The keys, values or items of a dict.
    view,
    // The result of a filter such as `map`. It is always true, has no length, and gives each item once.
    generator,
    dict,
    object,
  };

  Value() = default;
  Value(const Text& text) : Value(Text(text)) {}
  Value(Text&& text, Kind kind = Kind::string);
  // `held` is a value that the object keeps alive, which counts toward the limit on nesting.
  explicit Value(std::shared_ptr<Object> object, const Value& held = none());
  // `name` is what was looked for, for the error that using the value causes.
  static Value undefined(const Value& name);
  static Value absent() { return {Kind::absent, 0}; }
  static Value none() { return {Kind::none, 0}; }
  static Value boolean(bool value) { return {Kind::boolean, value}; }
  static Value integer(int64_t value) { return {Kind::integer, value}; }
  static Value real(double value);
  static Value string(std::string_view text) { return Text(text); }
  static Value list(Values items, Kind kind = Kind::list);
  // Of equal keys, the first gives the place and the last gives the value.
  static Value dict(const Members& members);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_defined() const { return kind_ != Kind::undefined; }
  // Whether an optional argument is there, and is not None.
  bool is_given() const { return kind_ != Kind::absent && kind_ != Kind::none; }
  // As in Python, a boolean is an integer too.
  bool is_integer() const { return kind_ == Kind::boolean || kind_ == Kind::integer; }
  bool is_number() const { return is_integer() || kind_ == Kind::real; }
  bool is_string() const { return kind_ == Kind::string || kind_ == Kind::markup; }
  bool is_sequence() const { return kind_ >= Kind::list && kind_ <= Kind::range; }
  bool has_items() const { return kind_ >= Kind::list && kind_ <= Kind::generator; }
  bool is_same(const Value& other) const;
  // Returns `fallback` in place of an absent argument.
  Value otherwise(const Value& fallback) const { return kind_ == Kind::absent ? fallback : *this; }

  // Each of these throws if the value is of another kind.
  int64_t as_integer() const;
  double as_real() const;
  const Text& as_text() const;
  std::string_view as_view() const { return as_text().view(); }
  // Of a generator, the items that are left.
  std::span<const Value> items() const;
  const Members& members() const;
  Object& object() const;
  // Takes that many items from a generator. It does nothing to other values.
  void consume(size_t count) const;

  // Python's name of the type.
  std::string type_name() const;
  // Throws an Error that names the missing variable or key, if the value is undefined.
  void check_defined() const;
  [[noreturn]] void fail_expecting(std::string_view expected) const;

 private:
  Value(Kind kind, int64_t bits) : kind_(kind), bits_(bits) {}
  void nest(const Value& item);

  Kind kind_ = Kind::undefined;
  int16_t depth_ = 0;  // How many lists and dicts lie inside one another.
  int64_t bits_ = 0;
  std::shared_ptr<void> shared_;
};

struct Arguments {
  Values positional;
  Members named = {};

  const Value& operator[](size_t index) const { return positional.at(index); }
};

// A namespace, a loop, a macro, a function or a method.
class Object {
 public:
  virtual ~Object() = default;
  virtual std::string type_name() const = 0;
  virtual Value attribute(const Value& name) { return Value::undefined(name); }
  virtual bool is_callable() const { return true; }
  virtual Value call(const Arguments& arguments) = 0;
};

bool is_true(const Value& value);
bool equal(const Value& a, const Value& b);
// Python's `a < b`, or `a <= b`.
bool less(const Value& a, const Value& b, bool or_equal = false);
bool contains(const Value& container, const Value& item);
int64_t length(const Value& value);
bool is_iterable(const Value& value);
// Returns what a `for` would see, as a list or a value like one.
Value iterate(const Value& value);
// Returns null if the dict has no such key.
const Value* find_member(const Members& members, const Value& key);
void set_member(Members& members, const Value& key, const Value& value);

// `value.name`, which prefers a method, and `value[key]`, which prefers an item.
Value get_attribute(const Value& value, const Value& name);
Value get_item(const Value& value, const Value& key);
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

enum class Arithmetic : uint8_t { add, subtract, multiply, divide, floor_divide, modulo, power };
Value compute(Arithmetic operation, const Value& a, const Value& b);

}  // namespace taper::text::jinja
