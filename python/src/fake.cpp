// Binds fake tensors, for taper.fake.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <taper/fake.h>

#include <list>

#include "bindings.h"

namespace taper::python {
namespace {

// The guards of this thread's open `with` blocks. They must end in the reverse order of their creation, so
// Python objects, which can die in any order, do not own them. A thread that ends inside a block leaves them.
std::list<FakeTensorGuard>& fake_guards() {
  thread_local std::list<FakeTensorGuard>* guards = nullptr;
  if (!guards) guards = new std::list<FakeTensorGuard>;
  return *guards;
}

}  // namespace

void bind_fake_tensors(nb::module_& module) {
  nb::class_<MemoryUsage>(module, "_MemoryUsage")
      .def_ro("allocated", &MemoryUsage::allocated)
      .def_ro("peak", &MemoryUsage::peak);
  nb::class_<FakeTensorMode>(module, "_FakeTensorMode")
      .def(nb::init())
      .def("memory_usage", &FakeTensorMode::memory_usage)
      .def("reset_peak_memory", &FakeTensorMode::reset_peak_memory)
      .def("enter",
           [](const FakeTensorMode& mode) {
             const EagerScope eagerly;
             fake_guards().emplace_back(mode);
           })
      .def("exit", [](const FakeTensorMode& /*mode*/) {
        check(!fake_guards().empty(), "this thread is not in a FakeTensorMode");
        fake_guards().pop_back();
      });
  module.def("_is_fake", [](const Tensor& t) { return t.device().is_fake(); });
}

}  // namespace taper::python
