// The types and conversions that the generated structs of op_nodes.h are made of. See graph/node_builder.h.
#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <type_traits>

#include "core/value.h"

namespace taper::detail {

// A float or a bool that may be a value of a graph, as a Size is for integers.
template <class T>
class SymbolicNumber {
 public:
  template <std::same_as<T> U>
  SymbolicNumber(U value) : number_(value) {}
  explicit SymbolicNumber(const Value& boxed) : number_(boxed.get<Scalar>()) {}

  // Throws Undecided unless the number is a constant.
  T value() const { return number_.to<T>(); }
  operator Value() const { return number_; }

 private:
  Scalar number_;
};

using SymFloat = SymbolicNumber<double>;
using SymBool = SymbolicNumber<bool>;

// Converts a node's argument to the type of its member. Unlike Value::as(), it keeps symbols.
template <class T>
T unbox_argument(const Value& value) {
  if constexpr (std::is_same_v<T, SymFloat> || std::is_same_v<T, SymBool>) {
    return T(value);
  } else if constexpr (std::is_same_v<T, Size>) {
    const auto& number = value.get<Scalar>();
    return Size::symbolic_(number.example_().to<int64_t>(), number.id_());
  } else {
    return value.as<T>();
  }
}

template <class T>
std::optional<T> unbox_optional(const Value& value) {
  if (value.is_none()) return std::nullopt;
  return unbox_argument<T>(value);
}

template <class T>
Value box_argument(const T& argument) {
  if constexpr (std::is_same_v<T, std::string>) {
    return std::string_view(argument);
  } else if constexpr (std::is_same_v<T, std::optional<std::string>>) {
    return argument ? box_argument(*argument) : Value();
  } else {
    return argument;
  }
}

// Makes a node's list of arguments from the members of a struct.
struct BoxArguments {
  template <class... Members>
  Values operator()(const Members&... members) const {
    Values values;
    values.reserve(sizeof...(members));
    (values.push_back(box_argument(members)), ...);
    return values;
  }
};

}  // namespace taper::detail
