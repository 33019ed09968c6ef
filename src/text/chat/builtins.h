// The filters, tests, methods and functions that a template can call.
#pragma once

#include "text/chat/value.h"

namespace taper::text::jinja {

struct Builtin {
  std::string_view name;
  // The parameters' names with spaces between them. An optional one ends in "?". A lone "*" takes anything.
  std::string_view parameters;
  // Gets a positional argument for each parameter, which is absent where the call gave none.
  Value (*function)(const Value& self, const Arguments& arguments);

  Value call(const Value& self, const Arguments& arguments) const;
};

// Returns null if the table has no such name.
const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);
// Returns a value that calls the builtin on `self`.
Value bind_builtin(const Builtin& builtin, const Value& self);

// These throw an Error with the name, if Taper does not know it.
const Builtin& find_filter(std::string_view name);
const Builtin& find_test(std::string_view name);
void check_method_name(std::string_view name);

// Returns the method, bound to `self`, if the type of `self` has one of that name.
std::optional<Value> find_method(const Value& self, const Value& name);
// Returns a global function such as `range`, or an undefined value.
Value find_function(const Value& name);

// The filters that take a list apart or put one together. find_filter() looks among them too.
std::span<const Builtin> sequence_filters();
// What `dict(...)` makes of its arguments.
Members members_of(const Arguments& arguments);
// The items of a dict, as tuples.
Values pairs_of(const Value& dict);

}  // namespace taper::text::jinja
