// Defines taper.Size, the subclass of tuple that holds a shape. A shape needs a type of its own, because
// Tensor(size) makes a tensor of that shape, while Tensor(tuple) makes a tensor of those values.
#include "bindings.h"

namespace taper::python {
namespace {

PyTypeObject* size_type = nullptr;  // Set once, on import.

// Converts a plain tuple to a Size, and passes any other result through, including null. Steals the
// reference.
PyObject* as_size_if_tuple(PyObject* result) {
  if (!result || !PyTuple_CheckExact(result)) return result;
  const nb::object arguments = nb::steal(PyTuple_Pack(1, result));
  Py_DECREF(result);
  return arguments.is_valid() ? PyTuple_Type.tp_new(size_type, arguments.ptr(), nullptr) : nullptr;
}

PyObject* subscript_size(PyObject* self, PyObject* key) {
  return as_size_if_tuple(PyTuple_Type.tp_as_mapping->mp_subscript(self, key));
}

PyObject* add_sizes(PyObject* left, PyObject* right) {
  if (!PyTuple_Check(left) || !PyTuple_Check(right)) Py_RETURN_NOTIMPLEMENTED;
  return as_size_if_tuple(PyTuple_Type.tp_as_sequence->sq_concat(left, right));
}

PyObject* count_elements(PyObject* self, PyObject* /*unused*/) {
  return guarded([&] { return nb::module_::import_("math").attr("prod")(nb::handle(self)); });
}

}  // namespace

nb::object to_size(const Shape& shape) {
  nb::object items = nb::steal(PyTuple_New(shape.size()));
  if (!items.is_valid()) throw nb::python_error();
  for (int64_t d = 0; d < shape.size(); ++d)
    PyTuple_SET_ITEM(items.ptr(), d, nb::int_(shape[d]).release().ptr());
  PyObject* size = as_size_if_tuple(items.release().ptr());
  if (!size) throw nb::python_error();
  return nb::steal(size);
}

void bind_size(nb::module_& module) {
  static PyMethodDef methods[] = {{"numel", count_elements, METH_NOARGS, nullptr}, {}};
  PyType_Slot slots[] = {{Py_mp_subscript, reinterpret_cast<void*>(subscript_size)},
                         {Py_nb_add, reinterpret_cast<void*>(add_sizes)},
                         {Py_tp_methods, methods},
                         {}};
  PyType_Spec spec{"taper.Size", 0, 0, Py_TPFLAGS_DEFAULT, slots};
  PyObject* type = PyType_FromSpecWithBases(&spec, reinterpret_cast<PyObject*>(&PyTuple_Type));
  if (!type) throw nb::python_error();
  size_type = reinterpret_cast<PyTypeObject*>(type);
  module.attr("Size") = nb::handle(type);
}

}  // namespace taper::python
