#include "defaults.h"

#include <nanobind/stl/string.h>

#include "core/promotion.h"

namespace taper::python {
namespace {

// As in PyTorch, the dtype is a setting of the process, and the device a setting of each thread.
DType default_dtype = DType::float32;
thread_local std::string default_device;  // Empty unless one has been set.

// Whether the operator makes a tensor from numbers, as zeros() does and zeros_like() does not.
bool is_factory(const Op& op) { return op.parameters[0].name != "self" && op.find("device") >= 0; }

bool is_inexact_number(const Tensor& t) { return is_wrapped(t) && !is_integral(t.dtype()); }
bool is_inexact_tensor(const Tensor& t) { return !is_wrapped(t) && !is_integral(t.dtype()); }

// A tensor that is no wrapped number, and has the default dtype or its complex counterpart.
Tensor with_default_dtype(const Tensor& t) {
  const DType dtype = is_complex(t.dtype()) ? complex_type(default_dtype) : default_dtype;
  return is_wrapped(t) ? scalar_tensor(t.item(), dtype) : t.to(dtype);
}

// The dtype of a call's first result. There is none if the call fails, or if its shapes depend on data.
std::optional<DType> dtype_of_result(const Op& op, std::span<const Value> arguments) {
  std::optional<DType> dtype;
  try {
    Values results;
    call_meta(op, arguments, results);
    for_tensors(results.at(0), [&](const Tensor& t) { dtype = dtype.value_or(t.dtype()); });
  } catch (const Error&) {
    return std::nullopt;  // The call itself raises the error, if there is one.
  }
  return dtype;
}

// For a result that has the library's default dtype, returns the dtype that it should have.
std::optional<DType> replacement_for(std::optional<DType> dtype) {
  if (dtype == DType::float32) return default_dtype;
  if (dtype == DType::complex64) return complex_type(default_dtype);
  return std::nullopt;
}

// A call with a floating-point tensor takes its dtype from that. One with only integers and numbers computes
// in the default dtype if it has a floating-point result, or compares with a floating-point number. Its
// operands are converted to that dtype first, as they are in PyTorch.
void convert_operands(const Op& op, std::span<Value> arguments) {
  bool has_inexact_tensor = false;
  bool has_inexact_number = false;
  bool has_operand = false;
  const auto is_operand = [&](size_t i) { return op.parameters[i].name != "condition"; };
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].is<DType>()) return;
    if (op.parameters[i].type == Type::scalar && arguments[i].is<Scalar>())
      has_inexact_number = has_inexact_number || arguments[i].get<Scalar>().is_floating_point();
    for_tensors(arguments[i], [&](const Tensor& t) {
      has_inexact_tensor = has_inexact_tensor || is_inexact_tensor(t);
      has_inexact_number = has_inexact_number || is_inexact_number(t);
      has_operand = has_operand || (is_operand(i) && !is_wrapped(t));
    });
  }
  if (has_inexact_tensor) return;
  const std::optional<DType> found = dtype_of_result(op, arguments);
  const std::optional<DType> wanted =
      found == DType::bool_ && has_inexact_number ? found : replacement_for(found);
  if (!wanted) return;
  Values converted(arguments.begin(), arguments.end());
  for (size_t i = 0; i < converted.size(); ++i) {
    for_tensors(converted[i], [&](Tensor& t) {
      if (is_operand(i) && (!is_wrapped(t) || !has_operand)) t = with_default_dtype(t);
    });
  }
  // An operator such as full_like() keeps the dtype of its tensor, and is no comparison.
  if (dtype_of_result(op, converted) == wanted) std::ranges::move(converted, arguments.begin());
}

void fill_factory_arguments(const Op& op, Values& arguments) {
  Value& device = arguments[op.find("device")];
  if (device.is_none() && !default_device.empty()) device = Device(default_device);
  const int dtype = op.find("dtype");
  if (default_dtype == DType::float32 || dtype < 0 || !arguments[dtype].is_none()) return;
  if (const std::optional<DType> wanted = replacement_for(dtype_of_result(op, arguments)))
    arguments[dtype] = *wanted;
}

}  // namespace

bool has_own_defaults = false;

const Op& apply_defaults(const Op& op, Values& arguments) {
  const bool makes_tensors = op.returns != Returns::nothing && op.returns != Returns::scalar;
  if (!op.name.starts_with("aten::") || !makes_tensors || op.parameters[0].written) return op;
  if (is_factory(op)) {
    fill_factory_arguments(op, arguments);
    return op;
  }
  if (default_dtype == DType::float32) return op;
  // This overload has no tensor to convert, unless its numbers become tensors.
  if (op.name == "aten::where.Scalar") {
    for (Value& number : std::span(arguments).subspan(1)) number = wrap(number.get<Scalar>());
    return apply_defaults(*find_op("aten::where.self"), arguments);
  }
  if (!op.is_out_variant()) {
    convert_operands(op, arguments);
  } else if (op.functional && !is_factory(*op.functional) &&
             op.functional->parameters.size() < arguments.size()) {
    convert_operands(*op.functional, std::span(arguments).first(op.functional->parameters.size()));
  }
  return op;
}

void apply_default_dtype(Tensor& a, Tensor& b, bool is_true_division) {
  if (default_dtype == DType::float32 || is_inexact_tensor(a) || is_inexact_tensor(b)) return;
  if (!is_true_division && !is_inexact_number(a) && !is_inexact_number(b)) return;
  for (Tensor* operand : {&a, &b}) {
    if (!is_wrapped(*operand)) *operand = with_default_dtype(*operand);
  }
}

DType result_type_by_default(const Tensor& a, const Tensor& b) {
  const DType dtype = result_type(a, b);
  return is_inexact_tensor(a) || is_inexact_tensor(b) ? dtype : replacement_for(dtype).value_or(dtype);
}

void bind_defaults(nb::module_& module) {
  // Once any thread has set a device, every call has to look.
  static bool has_set_device = false;
  module.def("get_default_dtype", [] { return default_dtype; });
  module.def(
      "set_default_dtype",
      [](DType dtype) {
        if (!is_floating_point(dtype))
          fail_type("the default dtype must be a floating-point one, not {}", dtype);
        default_dtype = dtype;
        has_own_defaults = has_set_device || dtype != DType::float32;
      },
      nb::arg("d"));
  module.def("_default_device", [] { return default_device; });
  module.def("_set_default_device", [](const std::string& name) {
    default_device = name;
    has_set_device = has_set_device || !name.empty();
    has_own_defaults = has_own_defaults || has_set_device;
  });
}

}  // namespace taper::python
