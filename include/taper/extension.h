// The header for plug-ins. It has all of Taper, and a short way to turn a C++ function into an operator.
#pragma once

#include <taper/library.h>
#include <taper/taper.h>

#include <utility>

namespace taper {
namespace detail {

// Returns the schema's name for the C++ type T, and a function that reads a T from an argument.
template <class T>
constexpr auto parameter_kind() {
  using A = const library::Argument&;
  if constexpr (std::is_same_v<T, Tensor>)
    return std::pair("Tensor", [](A a) { return a.tensor(); });
  else if constexpr (std::is_same_v<T, std::optional<Tensor>>)
    return std::pair("Tensor?", [](A a) { return a.is_none() ? T() : T(a.tensor()); });
  else if constexpr (std::is_same_v<T, TensorList>)
    return std::pair("Tensor[]", [](A a) { return a.tensors(); });
  else if constexpr (std::is_same_v<T, Scalar>)
    return std::pair("Scalar", [](A a) { return a.number(); });
  else if constexpr (std::is_arithmetic_v<T>)
    return std::pair(std::is_same_v<T, bool> ? "bool"
                     : std::is_integral_v<T> ? "int"
                                             : "float",
                     [](A a) { return a.number().to<T>(); });
  else if constexpr (std::is_same_v<T, Shape>)
    return std::pair("int[]", [](A a) { return a.integers(); });
  else if constexpr (std::is_same_v<T, DType>)
    return std::pair("ScalarType", [](A a) { return a.dtype(); });
  else {
    static_assert(std::is_same_v<T, std::string>, "no type of a schema matches this parameter's");
    return std::pair("str", [](A a) { return a.text(); });
  }
}

}  // namespace detail

namespace library {

// Defines a composite operator, such as "mine::scale", from a function that returns a Tensor or a TensorList.
// The schema follows from the function's type, and names the parameters _0, _1 and so on.
template <class Result, class... Parameters>
void define(const std::string& name, Result (*function)(Parameters...)) {
  static_assert(std::is_same_v<Result, Tensor> || std::is_same_v<Result, TensorList>,
                "an operator returns tensors");
  std::string schema = name + "(";
  size_t count = 0;
  for (const char* type :
       std::initializer_list<const char*>{detail::parameter_kind<std::decay_t<Parameters>>().first...}) {
    schema += (count == 0 ? "" : ", ") + std::string(type) + " _" + std::to_string(count);
    ++count;
  }
  const auto kernel = [function](const Arguments& a) {
    return [&]<size_t... kAt>(std::index_sequence<kAt...>) {
      return TensorList{function(detail::parameter_kind<std::decay_t<Parameters>>().second(a[kAt])...)};
    }(std::index_sequence_for<Parameters...>());
  };
  schema += std::is_same_v<Result, Tensor> ? ") -> Tensor" : ") -> Tensor[]";
  define({.schema = schema, .kernel = kernel, .is_composite = true});
}

}  // namespace library
}  // namespace taper
