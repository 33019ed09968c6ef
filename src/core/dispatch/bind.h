// Matching loosely typed arguments, from a file or from Python, to an operator's schema.
#pragma once

#include "core/dispatch/op.h"

namespace taper::detail {

// An empty name means the next position.
struct Argument {
  std::string_view name;
  Value value;
};

// `exact` refuses a number for a tensor and a tensor for a number, so that overloads can be told apart.
enum class Match : uint8_t { exact, convert };

// Fills `bound` with one value of the right type for each parameter, defaults included.
bool try_bind(const Op& op, std::span<const Argument> arguments, Match match, Values& bound);
// The same, with an error that says what is wrong.
Values bind_arguments(const Op& op, std::span<const Argument> arguments);

// Gives a value the parameter's type, if it can have that.
bool coerce(const Parameter& p, Value& v, Match match);

}  // namespace taper::detail
