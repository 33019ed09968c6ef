#include "core/value.h"

#include "core/tensor.h"

namespace taper::detail {

Value::Value() = default;
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

Value::Value(Tensor tensor) {
  if (tensor.defined()) data_.emplace<Tensor>(std::move(tensor));
}
Value::Value(TensorList tensors) : data_(std::in_place_type<TensorList>, std::move(tensors)) {}
Value::Value(Scalar number) : data_(std::in_place_type<Scalar>, number) {}
Value::Value(SizeList sizes) : data_(std::in_place_type<SizeList>, std::move(sizes)) {}
Value::Value(Floats floats) : data_(std::in_place_type<Floats>, std::move(floats)) {}
Value::Value(std::string_view text) : data_(std::in_place_type<std::string>, text) {}
Value::Value(DType dtype) : data_(std::in_place_type<DType>, dtype) {}
Value::Value(Device device) : data_(std::in_place_type<Device>, device) {}
Value::Value(Layout layout) : data_(std::in_place_type<Layout>, layout) {}
Value::Value(MemoryFormat format) : data_(std::in_place_type<MemoryFormat>, format) {}
Value::Value(Generator generator) : data_(std::in_place_type<Generator>, std::move(generator)) {}
Value::Value(FusedProgram program) : data_(std::in_place_type<FusedProgram>, std::move(program)) {}
Value::Value(ConvParams params) : data_(std::in_place_type<ConvParams>, std::move(params)) {}
Value::Value(QuantParams params) : data_(std::in_place_type<QuantParams>, params) {}

const Tensor& Value::tensor_or_undefined() const {
  static const Tensor undefined;
  return is_none() ? undefined : get<Tensor>();
}

std::string Value::kind() const {
  if (is<Scalar>())
    return get<Scalar>().is_bool() ? "a bool" : get<Scalar>().is_integer() ? "an int" : "a float";
  constexpr const char* kKinds[] = {"None",
                                    "a tensor",
                                    "a list of tensors",
                                    "",
                                    "a list of ints",
                                    "a list of floats",
                                    "a string",
                                    "a dtype",
                                    "a device",
                                    "a layout",
                                    "a memory format",
                                    "a generator",
                                    "a fused program",
                                    "convolution parameters",
                                    "quantization parameters"};
  return kKinds[data_.index()];
}

void Value::wrong_type() const { fail_type("{} stands where another type is needed", kind()); }

TensorList as_tensors(const Values& values) {
  TensorList tensors;
  for (const Value& value : values) {
    if (value.is<TensorList>())
      std::ranges::copy(value.get<TensorList>(), std::back_inserter(tensors));
    else
      tensors.push_back(value.is<Scalar>()   ? wrap(value.get<Scalar>()).clone()
                        : value.is<Tensor>() ? value.get<Tensor>()
                                             : Tensor());
  }
  return tensors;
}

std::optional<std::string> text_form_of(const Value& value) {
  if (value.is<FusedProgram>()) return to_string(value.get<FusedProgram>());
  if (value.is<ConvParams>()) return to_string(value.get<ConvParams>());
  if (value.is<QuantParams>()) return to_string(value.get<QuantParams>());
  return std::nullopt;
}

std::string to_string(const Value& value) {
  if (const std::optional<std::string> text = text_form_of(value)) return "'" + *text + "'";
  if (value.is<Scalar>()) return to_string(value.get<Scalar>());
  return value.is<std::string>() ? "'" + value.get<std::string>() + "'" : value.kind();
}

}  // namespace taper::detail
