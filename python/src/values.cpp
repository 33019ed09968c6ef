// Converts Python objects to Values, which are the arguments and results of operators, and back.
#include <nanobind/stl/complex.h>
#include <nanobind/stl/string.h>

#include "bindings.h"

namespace taper::python {
namespace {

Scalar int_to_scalar(nb::handle number) {
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (PyErr_Occurred()) throw nb::python_error();
  check(overflow == 0, "the integer {} does not fit in 64 bits", nb::str(number).c_str());
  return value;
}

// Converts a flat list or tuple of ints, of floats, or of tensors and Nones. In a list of numbers, a tensor
// of one element counts as a number.
std::optional<Value> from_sequence(nb::handle sequence) {
  Values items;
  for (const nb::handle item : sequence) {
    if (PyList_Check(item.ptr()) || PyTuple_Check(item.ptr())) return std::nullopt;
    std::optional<Value> value = try_value(item);
    if (!value) return std::nullopt;
    items.push_back(std::move(*value));
  }
  const auto is_tensor = [](const Value& item) { return item.is_none() || item.is<Tensor>(); };
  if (!items.empty() && std::ranges::all_of(items, is_tensor)) {
    TensorList tensors;
    for (const Value& item : items) tensors.push_back(item.as<Tensor>());
    return Value(tensors);
  }
  SizeList sizes;
  Floats floats;
  for (Value& item : items) {
    if (item.is<Tensor>() && item.get<Tensor>().numel() == 1) item = item.get<Tensor>().item();
    if (!item.is<Scalar>()) return std::nullopt;
    floats.push_back(item.as<double>());
    if (!item.get<Scalar>().is_floating_point() && !item.get<Scalar>().is_complex())
      sizes.push_back(item.as<Size>());
  }
  return sizes.size() == std::ssize(floats) ? Value(sizes) : Value(floats);
}

// Converts the types bool, int, float and complex to the dtypes that hold their values.
std::optional<Value> from_type(const PyTypeObject* type) {
  if (type == &PyBool_Type) return Value(DType::bool_);
  if (type == &PyLong_Type) return Value(DType::int64);
  if (type == &PyFloat_Type) return Value(DType::float64);
  if (type == &PyComplex_Type) return Value(DType::complex128);
  return std::nullopt;
}

// If `object` is an instance of the bound C++ type T, stores the object in `value` and returns true.
template <class T>
bool try_bound(nb::handle object, std::optional<Value>& value) {
  if (nb::isinstance<T>(object)) value = Value(nb::cast<T>(object));
  return value.has_value();
}

}  // namespace

std::optional<Value> try_value(nb::handle object) {
  PyObject* o = object.ptr();
  if (const Tensor* tensor = tensor_in(object)) return Value(*tensor);
  if (o == Py_None) return Value();
  if (PyBool_Check(o)) return Value(o == Py_True);
  if (PyLong_Check(o)) return Value(int_to_scalar(object));
  if (PyFloat_Check(o)) return Value(PyFloat_AsDouble(o));
  if (PyComplex_Check(o)) return Value(Scalar(Complex(PyComplex_RealAsDouble(o), PyComplex_ImagAsDouble(o))));
  if (PyList_Check(o) || PyTuple_Check(o)) return from_sequence(object);
  if (PyUnicode_Check(o)) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(o, &size);
    if (!text) throw nb::python_error();
    return Value(std::string_view(text, size));
  }
  if (PyType_Check(o)) return from_type(reinterpret_cast<PyTypeObject*>(o));
  if (is_tensor_object(object)) return std::nullopt;
  if (nb::hasattr(object, "__dlpack__")) return Value(import_array(object, true));
  std::optional<Value> value;
  // Python's enumeration also has the sparse layouts, which no operator takes.
  if (try_bound<Layout>(object, value)) return value->get<Layout>() == Layout::strided ? value : std::nullopt;
  if (try_bound<DType>(object, value) || try_bound<MemoryFormat>(object, value) ||
      try_bound<Generator>(object, value))
    return value;
  if (!nb::hasattr(object, "__array_interface__") || !nb::hasattr(object, "item")) return std::nullopt;
  // The object is a NumPy scalar, and item() gives the Python number.
  const nb::object number = object.attr("item")();
  const bool is_number =
      PyLong_Check(number.ptr()) || PyFloat_Check(number.ptr()) || PyComplex_Check(number.ptr());
  if (!is_number) return std::nullopt;
  return try_value(number);
}

Value to_value(nb::handle object) {
  std::optional<Value> value = try_value(object);
  if (!value) fail_type("Taper cannot use this {} as an argument", class_of(object));
  return std::move(*value);
}

nb::object to_python(const Value& value) {
  if (value.is<Tensor>()) return to_python(value.get<Tensor>());
  if (value.is<std::string>()) return to_str(value.get<std::string>());
  if (value.is<Scalar>()) {
    const auto& number = value.get<Scalar>();
    if (number.is_complex()) return nb::cast(number.to<Complex>());
    if (number.is_bool()) return nb::cast(number.to<bool>());
    if (number.is_integer()) return nb::cast(number.to<int64_t>());
    return nb::cast(number.to<double>());
  }
  nb::list list;
  if (value.is<SizeList>()) {
    for (const int64_t size : value.as<Shape>()) list.append(size);
    return nb::tuple(list);
  }
  if (value.is<Floats>()) {
    for (const double number : value.get<Floats>()) list.append(number);
    return list;
  }
  if (value.is<DType>()) return nb::cast(value.get<DType>());
  if (value.is<Device>()) return to_str(to_string(value.get<Device>()));
  if (!value.is<TensorList>()) return nb::none();
  for (const Tensor& tensor : value.get<TensorList>()) list.append(to_python(tensor));
  return list;
}

nb::object to_python(const Values& results) {
  if (results.empty()) return nb::none();
  if (results.size() == 1) return to_python(results[0]);
  nb::list items;
  for (const Value& result : results) items.append(to_python(result));
  return nb::tuple(items);
}

nb::dict as_dict(const TensorDict& tensors) {
  nb::dict result;
  for (const auto& [name, tensor] : tensors) result[to_str(name)] = to_python(tensor);
  return result;
}

TensorDict from_mapping(nb::handle mapping) {
  if (!nb::hasattr(mapping, "items")) fail_type("expected a dict of tensors, not a {}", class_of(mapping));
  TensorDict tensors;
  for (const nb::handle item : mapping.attr("items")()) {
    if (!nb::isinstance<nb::str>(item[0]))
      fail_type("a tensor's name must be a string, not a {}", class_of(item[0]));
    const auto name = nb::cast<std::string>(item[0]);
    tensors[name] = with_error_context(format("'{}'", name), [&] {
      return tensor_in(item[1]) ? *tensor_in(item[1]) : import_array(item[1], true);
    });
  }
  return tensors;
}

std::shared_ptr<PyObject> hold(nb::handle object) {
  const auto release = [](PyObject* held) {
    if (!nb::is_alive()) return;  // The interpreter has shut down.
    const nb::gil_scoped_acquire locked;
    Py_DECREF(held);
  };
  return {Py_NewRef(object.ptr()), release};
}

nb::object support(const char* name) { return nb::module_::import_("taper._support").attr(name); }

void warn(std::string_view text) {
  if (PyErr_WarnFormat(PyExc_UserWarning, 1, "%U", to_str(text).ptr()) != 0) throw nb::python_error();
}

nb::str to_str(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

std::string class_of(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

}  // namespace taper::python
