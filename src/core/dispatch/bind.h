// Binding: matching loosely typed arguments, from a file or from Python, to an operator's schema.
#pragma once

#include "core/dispatch/op.h"

namespace taper::detail {

// An argument with an empty name is positional.
struct Argument {
  std::string_view name;
  Value value;
};

// `convert` accepts a number for a tensor and a tensor for a number. `exact` does not, so that overloads can
// be told apart.
enum class Match : uint8_t { exact, convert };

// Fills `bound` with one value of the right type for each parameter, defaults included. It returns false if
// the arguments do not fit the schema.
bool try_bind(const Op& op, std::span<const Argument> arguments, Match match, Values& bound);
// Like try_bind() with Match::convert, but raises an Error that says what does not fit.
Values bind_arguments(const Op& op, std::span<const Argument> arguments);

// Converts a value to the parameter's type in place. It returns false if that is not possible.
bool coerce(const Parameter& p, Value& v, Match match);

}  // namespace taper::detail
