// Binds the Tensor class: its attributes, arithmetic and indexing. taper/_tensor.py adds the operators as
// methods.
#include <nanobind/stl/complex.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "compiler/lazy.h"
#include "core/print.h"
#include "defaults.h"

namespace taper::python {
namespace {

PyTypeObject* tensor_type = nullptr;  // Set once, on import.
PrintOptions print_options;           // The GIL guards them.

nb::tuple as_tuple(const Shape& shape) {
  nb::list items;
  for (const int64_t size : shape) items.append(size);
  return nb::tuple(items);
}

// Builds the lists for the dimensions from `dim` on, and advances `next` past the elements that it reads.
template <class T>
nb::object nested_list(const Shape& shape, int64_t dim, const T*& next) {
  if (dim == shape.size()) return nb::cast(*next++);
  nb::list items;
  for (int64_t i = 0; i < shape[dim]; ++i) items.append(nested_list(shape, dim + 1, next));
  return items;
}

nb::object to_list(const Tensor& t) {
  const auto as = [&]<class T>(T) {
    const EagerScope eagerly;
    const Tensor flat = t.detach().to(Device(), dtype_of<T>()).contiguous();
    const T* next = flat.data<const T>();
    return nested_list(t.shape(), 0, next);
  };
  if (t.dtype() == DType::bool_) return as(bool{});
  if (t.dtype() == DType::uint64) return as(uint64_t{});
  if (is_complex(t.dtype())) return as(std::complex<double>{});
  if (is_integral(t.dtype())) return as(int64_t{});
  return as(double{});
}

// Implements an arithmetic operator as a type slot that calls the typed C++ function. This skips overload
// resolution, and is the shortest path from Python to a kernel.
template <Tensor (*kFunction)(const Term&, const Term&), bool kIsTrueDivision = false>
PyObject* binary(PyObject* left, PyObject* right) {
  return guarded([&]() -> nb::object {
    const auto operand = [](nb::handle object) -> Tensor {
      if (const Tensor* tensor = tensor_in(object)) return *tensor;
      const Value value = try_value(object).value_or(Value());
      if (value.is<Scalar>()) return wrap(value.get<Scalar>());
      if (value.is<Tensor>()) return value.get<Tensor>();
      return Tensor();
    };
    Term a = operand(left);
    Term b = operand(right);
    if (!a.tensor.defined() || !b.tensor.defined()) return nb::not_implemented();
    if (has_own_defaults) apply_default_dtype(a.tensor, b.tensor, kIsTrueDivision);
    Mode*& mode = dispatch_state().mode;
    const Scoped unless_small(mode, mode && would_skip_recording(a.tensor, b.tensor) ? nullptr : mode);
    return to_python(maybe_interruptibly(a.tensor.numel() + b.tensor.numel() > Context::kGrain,
                                         [&] { return kFunction(a, b); }));
  });
}

// As in PyTorch, `2 * x` is `x * 2`, so the tensor comes first among its grad_fn's next_functions.
template <Tensor (*kFunction)(const Term&, const Term&)>
PyObject* commutative(PyObject* left, PyObject* right) {
  return tensor_in(left) ? binary<kFunction>(left, right) : binary<kFunction>(right, left);
}

PyObject* compare(PyObject* left, PyObject* right, int relation) {
  // The order is that of CPython's constants Py_LT to Py_GE.
  constexpr std::array kByRelation{binary<(operator<)>,  binary<(operator<=)>, binary<(operator==)>,
                                   binary<(operator!=)>, binary<(operator>)>,  binary<(operator>=)>};
  return kByRelation[relation](left, right);
}

Tensor remainder_of(const Term& a, const Term& b) { return remainder(a.tensor, b.tensor); }
Tensor floor_quotient(const Term& a, const Term& b) { return floor_divide(a.tensor, b.tensor); }
Tensor exclusive_or(const Term& a, const Term& b) { return bitwise_xor(a.tensor, b.tensor); }
Tensor matmul_of(const Term& a, const Term& b) { return matmul(a.tensor, b.tensor); }

// Converts like taper.tensor(data, dtype), but ignores the default device.
Tensor from_data(nb::handle data, nb::handle dtype) {
  return nb::cast<Tensor>(
      call_python(nb::module_::import_("taper._creation").attr("from_data"), data, dtype));
}

// Converts an index. A value beyond 64 bits saturates, as the ends of a slice do in Python.
int64_t as_integer(nb::handle number) {
  const Py_ssize_t value = PyNumber_AsSsize_t(number.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred()) throw nb::python_error();
  return value;
}

bool is_sequence(nb::handle item) {
  return PyList_Check(item.ptr()) || PyTuple_Check(item.ptr()) || PyRange_Check(item.ptr());
}

// Converts one item of a subscript.
Index as_index(nb::handle item) {
  if (const Tensor* tensor = tensor_in(item)) return *tensor;
  if (item.is_none()) return None;
  if (item.is(Py_Ellipsis)) return Ellipsis;
  if (PyBool_Check(item.ptr())) return item.is(Py_True);
  if (PySlice_Check(item.ptr())) {
    const auto& slice = *reinterpret_cast<PySliceObject*>(item.ptr());
    const auto part = [](nb::handle end) { return end.is_none() ? None : std::optional(as_integer(end)); };
    return Slice{part(slice.start), part(slice.stop), part(slice.step).value_or(1)};
  }
  if (PyLong_Check(item.ptr())) return as_integer(item);
  if (is_sequence(item)) {
    const Tensor listed = from_data(item, nb::none());
    return listed.numel() > 0 ? listed : listed.to(DType::int64);
  }
  if (nb::hasattr(item, "__dlpack__")) return from_data(item, nb::none());
  return as_integer(item);
}

// Returns whether a subscript has one item for each dimension. That holds for a tuple. PyTorch also reads a
// list of fewer than 32 items as a tuple, unless the list holds only numbers.
bool is_read_as_tuple(nb::handle key) {
  constexpr size_t kMaxItems = 31;
  if (PyTuple_Check(key.ptr())) return true;
  if (!PyList_Check(key.ptr()) || nb::len(key) > kMaxItems) return false;
  for (const nb::handle item : key) {
    if (item.is_none() || item.is(Py_Ellipsis) || PySlice_Check(item.ptr()) || is_sequence(item) ||
        nb::hasattr(item, "__dlpack__"))
      return true;
  }
  return false;
}

std::vector<Index> as_key(nb::handle key) {
  if (!is_read_as_tuple(key)) return {as_index(key)};
  std::vector<Index> items;
  for (const nb::handle item : key) items.push_back(as_index(item));
  return items;
}

// Makes `object`, which holds no tensor yet, the Python object of `tensor`.
void construct(nb::handle object, Tensor tensor) {
  new (nb::inst_ptr<Wrapper>(object)) Wrapper(std::move(tensor), object.ptr());
  nb::inst_mark_ready(object);
}

// The tp_new slot, which only subclasses reach. As in PyTorch, `Tensor.__new__(cls, data)` gives a complete
// tensor. Without arguments, it gives an object that holds no tensor until __init__ or _construct() runs.
PyObject* new_of_subclass(PyTypeObject* type, PyObject* args, PyObject* /*keywords*/) {
  return guarded([&] {
    nb::object object = nb::inst_alloc(reinterpret_cast<PyObject*>(type));
    if (nb::len(args) > 0) nb::handle(tensor_type).attr("__init__")(object, *nb::handle(args));
    return object;
  });
}

// An attribute may refer back to the tensor, so the garbage collector must track a tensor that has one.
int set_tensor_attribute(PyObject* tensor, PyObject* name, PyObject* value) {
  const int status = PyObject_GenericSetAttr(tensor, name, value);
  if (*_PyObject_GetDictPtr(tensor) && PyObject_GC_IsTracked(tensor) == 0) PyObject_GC_Track(tensor);
  return status;
}

int traverse_tensor(PyObject* tensor, visitproc visit, void* arg) {
  Py_VISIT(*_PyObject_GetDictPtr(tensor));
  return visit_hooks(tensor, visit, arg);
}

int clear_tensor(PyObject* tensor) {
  PyObject** attributes = _PyObject_GetDictPtr(tensor);
  Py_CLEAR(*attributes);
  return clear_hooks(tensor);
}

template <class Function>
PyType_Slot slot(int id, Function* function) {
  return {id, reinterpret_cast<void*>(function)};
}

}  // namespace

const Tensor* tensor_in(nb::handle object) {
  if (!PyObject_TypeCheck(object.ptr(), tensor_type) || !nb::inst_ready(object)) return nullptr;
  return nb::inst_ptr<Wrapper>(object);
}

bool is_tensor_object(nb::handle object) { return PyObject_TypeCheck(object.ptr(), tensor_type) != 0; }

nb::object to_python(Tensor tensor) {
  if (!tensor.defined()) return nb::none();
  // The callback of a weak reference can reach a Python object that is being deleted. That object must not be
  // reused.
  auto* existing = static_cast<PyObject*>(tensor.impl_().wrapper);
  if (existing && Py_REFCNT(existing) > 0) return nb::borrow(existing);
  nb::object object = tensor.impl_().is_parameter
                          ? nb::inst_alloc(nb::module_::import_("taper._subclasses").attr("Parameter"))
                          : nb::inst_alloc(reinterpret_cast<PyObject*>(tensor_type));
  // Only a tensor with a hook or an attribute can be part of a cycle, so the garbage collector ignores the
  // others.
  PyObject_GC_UnTrack(object.ptr());
  construct(object, std::move(tensor));
  return object;
}

void bind_tensor(nb::module_& module) {
  const PyType_Slot slots[] = {slot(Py_nb_add, commutative<(operator+)>),
                               slot(Py_nb_subtract, binary<(operator-)>),
                               slot(Py_nb_multiply, commutative<(operator*)>),
                               slot(Py_nb_true_divide, binary<(operator/), true>),
                               slot(Py_nb_floor_divide, binary<floor_quotient>),
                               slot(Py_nb_remainder, binary<remainder_of>),
                               slot(Py_nb_and, binary<(operator&)>),
                               slot(Py_nb_or, binary<(operator|)>),
                               slot(Py_nb_xor, binary<exclusive_or>),
                               slot(Py_nb_matrix_multiply, binary<matmul_of>),
                               slot(Py_tp_richcompare, compare),
                               slot(Py_tp_hash, PyBaseObject_Type.tp_hash),
                               slot(Py_tp_new, new_of_subclass),
                               slot(Py_tp_setattro, set_tensor_attribute),
                               slot(Py_tp_traverse, traverse_tensor),
                               slot(Py_tp_clear, clear_tensor),
                               {0, nullptr}};
  using Dim = std::optional<int64_t>;
  nb::class_<Wrapper> type(module, "Tensor", nb::type_slots(slots), nb::dynamic_attr(),
                           nb::is_weak_referenceable());
  tensor_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  type.def_prop_ro("shape", [](const Tensor& t) { return to_size(t.shape()); })
      .def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("device",
                   [](const Tensor& t) { return call_python(support("device"), to_string(t.device())); })
      .def("__init__",
           [](nb::handle self, const nb::args& args, const nb::kwargs& keywords) {
             if (!PyObject_TypeCheck(self.ptr(), tensor_type))
               fail_type("a {} is not a tensor", class_of(self));
             if (nb::inst_ready(self)) return;  // The __new__ of a subclass has made the tensor.
             if (!keywords.empty()) fail_type("Tensor() takes no keyword arguments. Call taper.tensor()");
             const nb::object created =
                 nb::module_::import_("taper._creation").attr("from_legacy_arguments")(args);
             construct(self, nb::cast<Tensor>(created));
           })
      .def(
          "__getitem__", [](const Tensor& t, nb::handle key) { return t.at(as_key(key)); },
          nb::arg("key").none())
      .def(
          "__setitem__",
          [](const Tensor& t, nb::handle key, nb::handle value) {
            t.put_at(as_key(key),
                     tensor_in(value) ? *tensor_in(value) : from_data(value, nb::cast(t.dtype())));
          },
          nb::arg("key").none(), nb::arg("value"))
      .def_prop_ro("ndim", &Tensor::dim)
      .def("dim", &Tensor::dim)
      .def("numel", &Tensor::numel)
      .def(
          "size",
          [](const Tensor& t, Dim dim) -> nb::object {
            return dim ? nb::cast(t.size(*dim)) : to_size(t.shape());
          },
          nb::arg("dim") = nb::none())
      .def(
          "stride",
          [](const Tensor& t, Dim dim) -> nb::object {
            return dim ? nb::cast(t.stride(*dim)) : as_tuple(t.strides());
          },
          nb::arg("dim") = nb::none())
      .def("storage_offset", &Tensor::storage_offset)
      .def("is_contiguous", &Tensor::is_contiguous,
           nb::arg("memory_format") = MemoryFormat::contiguous_format)
      .def("data_ptr",
           [](const Tensor& t) {
             const EagerScope eagerly;
             return is_meta(t) ? 0 : reinterpret_cast<uintptr_t>(address(t));
           })
      .def("tolist", to_list)
      .def(
          "numpy", [](const Tensor& t, bool force) { return export_numpy(force ? t.detach().cpu() : t); },
          nb::kw_only(), nb::arg("force") = false, "An array that shares the tensor's memory.")
      .def("__dlpack__",
           [](const Tensor& t, const nb::kwargs& options) {
             const bool copy = options.contains("copy") && options["copy"].is(Py_True);
             if (copy) nb::del(options["copy"]);
             return export_dlpack(copy ? t.clone() : t).attr("__dlpack__")(**options);
           })
      .def("__dlpack_device__", [](const Tensor&) { return nb::make_tuple(1, 0); })  // CPU number 0.
      .def("__repr__", [](const Tensor& t) { return print_tensor(t, print_options); });
  nb::class_<PrintOptions>(module, "_PrintOptions")
      .def(nb::init())
      .def_rw("precision", &PrintOptions::precision, nb::arg().none())
      .def_rw("threshold", &PrintOptions::threshold)
      .def_rw("edgeitems", &PrintOptions::edge_items)
      .def_rw("linewidth", &PrintOptions::line_width, nb::arg().none())
      .def_rw("sci_mode", &PrintOptions::scientific, nb::arg().none());
  module.attr("_print_options") = nb::cast(print_options, nb::rv_policy::reference);
  module.def("_construct", [](nb::handle object, const Tensor& tensor) {
    check(PyObject_TypeCheck(object.ptr(), tensor_type) && !nb::inst_ready(object),
          "expected a new object of a subclass of Tensor");
    construct(object, tensor);
  });
  module.def(
      "from_numpy", [](nb::handle array) { return import_array(array, false); }, nb::arg("ndarray"),
      "A tensor that shares the array's memory.");
  module.def("_read_array", [](nb::handle array) { return import_array(array, true); });
  module.def(
      "from_dlpack", [](nb::handle array) { return import_array(array, false); }, nb::arg("ext_tensor"),
      "A tensor that shares the memory of any DLPack producer.");
}

}  // namespace taper::python
