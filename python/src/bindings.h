// What the files of the extension module share: conversions between Python's objects and Taper's.
#pragma once

#include <nanobind/nanobind.h>
#include <taper/taper.h>

#include "core/dispatch/op.h"

namespace taper::python {

namespace nb = nanobind;
using namespace detail;

void bind_size(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_operators(nb::module_& module);
void bind_program(nb::module_& module);
void bind_files(nb::module_& module);
void bind_interrupts(nb::module_& module);
void bind_autograd(nb::module_& module);
void bind_library(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_optimizers(nb::module_& module);
void bind_profiler(nb::module_& module);
void bind_distributed(nb::module_ module);
void bind_gpu(nb::module_ module);
void bind_hipify(nb::module_& module);
void bind_testing(nb::module_& module);

// What a Python tensor holds. A Tensor has at most one at a time, so that `is` and dict keys work.
struct Wrapper : Tensor {
  Wrapper(Tensor tensor, PyObject* self) : Tensor(std::move(tensor)), self(self) { impl_().wrapper = self; }
  Wrapper(const Wrapper&) = delete;
  Wrapper& operator=(const Wrapper&) = delete;
  ~Wrapper() {
    if (impl_().wrapper == self) impl_().wrapper = nullptr;
  }
  PyObject* self;
};

// The Tensor inside `object`, or null.
const Tensor* tensor_in(nb::handle object);
nb::object to_python(Tensor tensor);
nb::object to_size(const Shape& shape);

// For Python's collector: the hooks that only this tensor keeps alive, which may refer back to it.
int visit_hooks(PyObject* tensor, visitproc visit, void* argument);
int clear_hooks(PyObject* tensor);

// Shares the memory of a NumPy array or DLPack producer. What cannot be shared, such as negative
// strides or PyTorch's lazy conjugate, is copied if `may_copy` and otherwise refused.
Tensor import_array(nb::handle object, bool may_copy);
bool is_ndarray(nb::handle object);
nb::object export_numpy(const Tensor& tensor);
// An object with __dlpack__.
nb::object export_dlpack(const Tensor& tensor);

// Nothing for an object that stands for no Value.
std::optional<Value> try_value(nb::handle object);
Value to_value(nb::handle object);
nb::object to_python(const Value& value);
// None, the one result, or a tuple.
nb::object to_python(const Values& results);

nb::dict as_dict(const TensorDict& tensors);
TensorDict from_mapping(nb::handle mapping);
std::string path_of(nb::handle path);
// A reference that any thread may drop.
std::shared_ptr<PyObject> hold(nb::handle object);
// A member of taper._support.
nb::object support(const char* name);
void warn(std::string_view text);

// Text from a file may not be UTF-8.
nb::str to_str(std::string_view text);
std::string class_of(nb::handle object);

// Calls Python code, with the GIL held. At exit Python may end the thread in there, and `noexcept` then has
// it parked before any destructor touches the interpreter (see interrupts.cpp).
template <class... Arguments>
nb::object call_python(nb::handle function, const Arguments&... arguments) {
  const nb::tuple boxed = nb::make_tuple(arguments...);
  PyObject* result = [&]() noexcept { return PyObject_Call(function.ptr(), boxed.ptr(), nullptr); }();
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// Sets the Python exception for the C++ one that is being handled.
void set_python_error() noexcept;

// For functions that CPython calls directly.
template <class Body>
PyObject* guarded(Body body) noexcept {
  try {
    return body().release().ptr();
  } catch (...) {
    set_python_error();
    return nullptr;
  }
}

// Runs `body` without the GIL, and stops it on Ctrl-C or when cancel_when() says so.
void interruptibly(FunctionRef<void()> body);

// Lets other Python threads run during work that is large enough to repay it.
template <class Body>
auto maybe_unlocked(bool large, const Body& body) {
  std::optional<nb::gil_scoped_release> unlocked;
  if (large) unlocked.emplace();
  return body();
}

// The same for work that may be left half done.
template <class Body>
auto maybe_interruptibly(bool large, const Body& body) {
  if (!large) return body();
  decltype(body()) result;
  interruptibly([&] { result = body(); });
  return result;
}

}  // namespace taper::python

// None is an undefined tensor.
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
