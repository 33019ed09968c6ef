// A Value holds any argument or result of an operator, as PyTorch's IValue does.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "core/fused/conv_params.h"
#include "core/fused/fused_program.h"
#include "core/fused/quant_params.h"
#include "core/size.h"

namespace taper::detail {

using Floats = std::vector<double>;

class Value {
 public:
  // Makes None. The special members are out of line because the variant's are slow to compile.
  Value();
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  Value(Tensor tensor);  // An undefined tensor becomes None.
  Value(TensorList tensors);
  Value(Scalar number);
  Value(Size size) : Value(Scalar(size)) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Value(T number) : Value(Scalar(number)) {}
  Value(Flag flag) : Value(flag.value) {}
  Value(SizeList sizes);
  Value(const Shape& shape) : Value(SizeList(shape)) {}
  Value(Floats floats);
  Value(std::string_view text);
  Value(DType dtype);
  Value(Device device);
  Value(Layout layout);
  Value(MemoryFormat format);
  Value(Generator generator);
  Value(FusedProgram program);
  Value(ConvParams params);
  Value(QuantParams params);
  template <class T>
  Value(const std::optional<T>& maybe) : Value(maybe ? Value(*maybe) : Value()) {}

  bool is_none() const { return data_.index() == 0; }
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(data_);
  }
  // Throws an Error if the value has another type.
  template <class T>
  const T& get() const {
    if (!is<T>()) wrong_type();
    return *std::get_if<T>(&data_);
  }
  template <class T>
  T& get() {
    return const_cast<T&>(std::as_const(*this).get<T>());
  }

  // Converts the value to the C++ type of an operator's parameter. None gives an undefined tensor.
  template <class T>
  decltype(auto) as() const {
    if constexpr (std::is_same_v<T, Tensor>)
      return tensor_or_undefined();
    else if constexpr (std::is_arithmetic_v<T>)
      return get<Scalar>().to<T>();
    else if constexpr (std::is_same_v<T, Size>)
      return as_size(get<Scalar>());
    else if constexpr (std::is_same_v<T, Shape>)
      return values(get<SizeList>());
    else if constexpr (std::is_same_v<T, std::string_view>)
      return std::string_view(get<std::string>());
    else
      return get<T>();
  }
  // Does the same for a parameter whose type is a std::optional.
  template <class Optional>
  [[gnu::noinline]] Optional maybe() const {
    return is_none() ? Optional() : Optional(as<typename Optional::value_type>());
  }

  // Describes the value's type for an error message, such as "a tensor" or "an int".
  std::string kind() const;

 private:
  const Tensor& tensor_or_undefined() const;
  [[noreturn]] void wrong_type() const;

  std::variant<std::monostate, Tensor, TensorList, Scalar, SizeList, Floats, std::string, DType, Device,
               Layout, MemoryFormat, Generator, FusedProgram, ConvParams, QuantParams>
      data_;
};

using Values = std::vector<Value>;

// Flattens the values into tensors. A number becomes a tensor, and any other non-tensor an undefined tensor.
TensorList as_tensors(const Values& values);

// Returns the text form of a FusedProgram, a ConvParams or a QuantParams, and nothing for any other value.
// The text loses nothing, and binding it to a parameter of that type reads it back.
std::optional<std::string> text_form_of(const Value& value);

// Prints a number or a string as Python does, a value with a text form as that string, and any other by its
// kind.
std::string to_string(const Value& value);

// Calls body(tensor) for the tensor, or each defined tensor of the list, that `value` holds.
template <class V, class Body>
void for_tensors(V& value, Body body) {
  if (value.template is<Tensor>()) body(value.template get<Tensor>());
  if (!value.template is<TensorList>()) return;
  for (auto& tensor : value.template get<TensorList>()) {
    if (tensor.defined()) body(tensor);
  }
}

}  // namespace taper::detail
