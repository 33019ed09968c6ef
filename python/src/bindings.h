// Declarations that the files of the extension module share: conversions between Python objects and Taper's
// types, and helpers for exceptions and the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <taper/taper.h>

#include "core/dispatch/op.h"

namespace taper::python {

namespace nb = nanobind;
using namespace detail;

// Each function adds one file's classes and functions to the module. See also optional_libraries.h.
void bind_size(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_operators(nb::module_& module);
void bind_program(nb::module_& module);
void bind_lora(nb::module_& module);
void bind_files(nb::module_& module);
void bind_interrupts(nb::module_& module);
void bind_autograd(nb::module_& module);
void bind_transforms(nb::module_& module);
void bind_library(nb::module_& module);
void bind_fake_tensors(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_optimizers(nb::module_& module);
void bind_profiler(nb::module_& module);
void bind_hipify(nb::module_& module);
void bind_testing(nb::module_& module);

// The C++ object inside a Python tensor. A Tensor has at most one Python object at a time, and remembers that
// object, so that `is` works and tensors can be dict keys.
struct Wrapper : Tensor {
  Wrapper(Tensor tensor, PyObject* self) : Tensor(std::move(tensor)), self(self) { impl_().wrapper = self; }
  Wrapper(const Wrapper&) = delete;
  Wrapper& operator=(const Wrapper&) = delete;
  ~Wrapper() {
    if (impl_().wrapper == self) impl_().wrapper = nullptr;
  }
  PyObject* self;
};

// Returns the Tensor inside `object`, or null if `object` is not a taper.Tensor.
const Tensor* tensor_in(nb::handle object);
// Returns whether `object` is a taper.Tensor. A sparse or a quantized one is, but has no Tensor inside.
bool is_tensor_object(nb::handle object);
// Returns the tensor's Python object, which is created if there is none. An undefined tensor gives None.
nb::object to_python(Tensor tensor);
// Returns a taper.Size.
nb::object to_size(const Shape& shape);

// The tp_traverse and tp_clear slots of a tensor. A hook may refer back to its tensor, so Python's garbage
// collector must see the hooks that only this tensor keeps alive.
int visit_hooks(PyObject* tensor, visitproc visit, void* argument);
int clear_hooks(PyObject* tensor);

// Returns a tensor that shares the memory of a NumPy array or a DLPack producer. Some arrays cannot be
// shared, such as those with negative strides or with PyTorch's lazy conjugate flag. Such an array is copied
// into a read-only tensor if `may_copy` is true, and is refused otherwise.
Tensor import_array(nb::handle object, bool may_copy);
// Returns whether the type of `object` is exactly numpy.ndarray.
bool is_ndarray(nb::handle object);
// Returns a NumPy array that shares the tensor's memory.
nb::object export_numpy(const Tensor& tensor);
// Returns an object whose __dlpack__ method shares the tensor's memory.
nb::object export_dlpack(const Tensor& tensor);

// Converts a Python object to an operator's argument. If no kind of Value fits the object, try_value returns
// nullopt and to_value throws a type error.
std::optional<Value> try_value(nb::handle object);
Value to_value(nb::handle object);
nb::object to_python(const Value& value);
// Returns None for no results, the result itself for one, and a tuple for several.
nb::object to_python(const Values& results);

nb::dict as_dict(const TensorDict& tensors);
// Converts a mapping from names to tensors or arrays.
TensorDict from_mapping(nb::handle mapping);
// Converts a str, bytes or os.PathLike to a path in the file system's encoding.
std::string path_of(nb::handle path);
// Returns a reference to `object` that any thread may drop, whether or not the thread holds the GIL.
std::shared_ptr<PyObject> hold(nb::handle object);
// Returns the attribute `name` of the Python module taper._support.
nb::object support(const char* name);
// Issues a UserWarning.
void warn(std::string_view text);

// Converts text to a str, replacing invalid UTF-8, which text from a file may contain.
nb::str to_str(std::string_view text);
// Returns the name of the object's type, for error messages.
std::string class_of(nb::handle object);

// Calls a Python function. The caller must hold the GIL. During shutdown, Python may end the thread inside
// the call. The `noexcept` then parks the thread before any destructor touches the interpreter (see
// interrupts.cpp).
template <class... Arguments>
nb::object call_python(nb::handle function, const Arguments&... arguments) {
  const nb::tuple boxed = nb::make_tuple(arguments...);
  PyObject* result = [&]() noexcept { return PyObject_Call(function.ptr(), boxed.ptr(), nullptr); }();
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// Sets the Python exception for the C++ one that is being handled.
void set_python_error() noexcept;

// Wraps the body of a function that CPython calls directly. Returns a new reference to the body's result, or
// sets the Python exception and returns null.
template <class Body>
PyObject* guarded(Body body) noexcept {
  try {
    return body().release().ptr();
  } catch (...) {
    set_python_error();
    return nullptr;
  }
}

// Runs `body` without the GIL. Ctrl-C or a test from taper.cancel_when() cancels the body.
void interruptibly(FunctionRef<void()> body);

// Runs `body`, and releases the GIL meanwhile if the work is `large` enough to repay the cost of doing so.
template <class Body>
auto maybe_unlocked(bool large, const Body& body) {
  std::optional<nb::gil_scoped_release> unlocked;
  if (large) unlocked.emplace();
  return body();
}

// Like maybe_unlocked, but large work can also be cancelled. The body must be safe to leave half done.
template <class Body>
auto maybe_interruptibly(bool large, const Body& body) {
  if (!large) return body();
  decltype(body()) result;
  interruptibly([&] { result = body(); });
  return result;
}

}  // namespace taper::python

// Lets bound functions take and return a Tensor. None corresponds to an undefined tensor.
template <>
struct nanobind::detail::type_caster<taper::Tensor> {
  NB_TYPE_CASTER(taper::Tensor, const_name("Tensor"))

  bool from_python(handle object, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const taper::Tensor* tensor = taper::python::tensor_in(object);
    value = tensor ? *tensor : taper::Tensor();
    return tensor || object.is_none();
  }
  static handle from_cpp(const taper::Tensor& tensor, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return taper::python::guarded([&] { return taper::python::to_python(tensor); });
  }
};
