// The entry point of the extension module taper._C, and its exceptions, enumerations and global settings.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <random>
#include "base/machine.h"

#include "base/scaling_model.h"
#include "bindings.h"
#include "core/dispatch/autocast.h"
#include "core/promotion.h"
#include "defaults.h"
#include "optional_libraries.h"
#include "pickling.h"
#include "shared_memory.h"

namespace taper::python {
namespace {

// The Python exception class for each kind of Error. The classes live as long as the interpreter.
std::array<PyObject*, 5> error_types{};

void set_error(const Error& error) {
  PyErr_SetObject(error_types[static_cast<size_t>(error.kind())], to_str(error.what()).ptr());
}

void bind_errors(nb::module_& module) {
  const auto add = [&](const char* name, const char* doc, nb::handle bases) {
    PyObject* type = PyErr_NewExceptionWithDoc(format("taper.{}", name).c_str(), doc, bases.ptr(), nullptr);
    module.attr(name) = nb::handle(type);
    return type;
  };
  const nb::handle error = add("Error", "Input that Taper refuses.", PyExc_RuntimeError);
  error_types = {error.ptr(), PyExc_IndexError, PyExc_TypeError,
                 add("OutOfMemoryError", "An allocation failed, or passed a limit.",
                     nb::make_tuple(error, nb::handle(PyExc_MemoryError))),
                 add("CancelledError", "cancel_when() stopped the work.", error)};
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    // With no exception, Python is ending this thread. The terminate handler of interrupts.cpp parks it.
    if (!thrown) std::terminate();
    try {
      std::rethrow_exception(thrown);
    } catch (...) {
      set_error(caught_error());
    }
  });
}

// Binds an enumeration whose values count from 0. A member prints as it does in PyTorch, as in
// "taper.float32".
template <class T>
nb::enum_<T> bind_enum(nb::module_& module, const char* name, const std::vector<std::string>& members) {
  nb::enum_<T> type(module, name);
  for (size_t i = 0; i < members.size(); ++i) type.value(members[i].c_str(), static_cast<T>(i));
  for (const char* method : {"__repr__", "__str__"}) {
    type.def(method, [members](T value) { return "taper." + members[static_cast<size_t>(value)]; });
  }
  return type;
}

// Binds dtypes, layouts and memory formats.
void bind_dtypes(nb::module_& module) {
  std::vector<std::string> dtypes(kDTypeCount);
  for (int i = 0; i < kDTypeCount; ++i) dtypes[i] = to_string(static_cast<DType>(i));
  bind_enum<DType>(module, "dtype", dtypes)
      .def_prop_ro("itemsize", [](DType t) { return itemsize(t); })
      .def_prop_ro("is_floating_point", [](DType t) { return is_floating_point(t); })
      .def_prop_ro("is_complex", [](DType t) { return is_complex(t); })
      .def_prop_ro("is_signed", [](DType t) { return t != DType::bool_ && to_string(t)[0] != 'u'; })
      .def("to_real", real_type)
      .def("to_complex", complex_type);
  bind_enum<Layout>(module, "layout", {"strided", "sparse_coo", "sparse_csr", "sparse_csc"});
  bind_enum<MemoryFormat>(module, "memory_format",
                          {"contiguous_format", "preserve_format", "channels_last", "channels_last_3d"});
  module.def("_promote_types", promote_types);
  module.def("can_cast", can_cast, nb::arg("from_"), nb::arg("to"));
  module.def(
      "result_type",
      [](nb::handle tensor1, nb::handle tensor2) {
        const auto operand = [](nb::handle object) {
          const Value value = to_value(object);
          if (!value.is<Scalar>() && !value.is<Tensor>())
            fail_type("expected a tensor or a number, not a {}", class_of(object));
          return value.is<Scalar>() ? wrap(value.get<Scalar>()) : value.get<Tensor>();
        };
        return result_type_by_default(operand(tensor1), operand(tensor2));
      },
      nb::arg("tensor1"), nb::arg("tensor2"));
  module.def("compiled_with_cxx11_abi", [] { return sizeof(std::string) > sizeof(void*); });
  module.def("_as_dtype", [](nb::handle type) {
    const Value value = to_value(type);
    if (!value.is<DType>()) fail_type("expected a dtype, not a {}", class_of(type));
    return value.get<DType>();
  });
}

// Binds random number generators.
void bind_generators(nb::module_& module) {
  // A seed may be negative or too large. Its low 64 bits are used.
  const auto seed_bits = [](nb::handle seed) { return PyLong_AsUnsignedLongLongMask(nb::int_(seed).ptr()); };
  nb::class_<Generator>(module, "Generator")
      .def(
          "__init__",
          [](Generator* self, const std::string& device) {
            check(!Device(device).is_meta(), "a generator cannot be on the meta device");
            new (self) Generator();
          },
          nb::arg("device") = "cpu")
      .def_prop_ro("device", [](const Generator& /*self*/) { return call_python(support("device"), "cpu"); })
      .def("initial_seed", &Generator::initial_seed)
      .def("seed",
           [](const Generator& self) {
             std::random_device entropy;
             self.manual_seed(uint64_t{entropy()} << 32 | entropy());
             return self.initial_seed();
           })
      .def("get_state", &Generator::get_state)
      .def("set_state",
           [](const Generator& self, const Tensor& state) {
             self.set_state(state);
             return self;
           })
      .def("manual_seed", [=](const Generator& self, nb::handle seed) {
        self.manual_seed(seed_bits(seed));
        return self;
      });
  module.def(
      "manual_seed",
      [=](nb::handle seed) {
        manual_seed(seed_bits(seed));
        return default_generator();
      },
      nb::arg("seed"));
  module.def("_default_generator", [] { return default_generator(); });
  module.def("get_rng_state", [] { return default_generator().get_state(); });
  module.def(
      "set_rng_state", [](const Tensor& state) { default_generator().set_state(state); },
      nb::arg("new_state"));
}

// Binds the number of threads, the limits and the autocast state.
void bind_global_settings(nb::module_& module) {
  module.def("get_num_threads", get_num_threads);
  module.def("set_num_threads", set_num_threads, nb::arg("count"));
  module.def("_active_isa", [] { return to_string(active_isa()); });
  module.def("_run_eagerly", [](nb::handle body) {
    const EagerScope eagerly;
    return call_python(body);
  });
  module.def("_time_barrier", ScalingModel::time_barrier);
  module.def("_run_in_turn", [](const nb::callable& function) {
    ScalingModel model;
    function();
    const int64_t total = model.elapsed();
    nb::list jobs;
    for (const ScalingModel::Job& job : model.jobs()) jobs.append(nb::make_tuple(job.start, job.part_times));
    return nb::make_tuple(total, jobs);
  });
  module.def(
      "get_limit", [](const std::string& name) { return get_limit(find_limit(name)); }, nb::arg("name"));
  module.def(
      "set_limit", [](const std::string& name, int64_t value) { set_limit(find_limit(name), value); },
      nb::arg("name"), nb::arg("value"));
  module.def("_autocast_types", [] {
    return nb::make_tuple(AutocastBlocks::current().cpu, AutocastBlocks::current().accelerators);
  });
  module.def(
      "_set_autocast_types",
      [](std::optional<DType> cpu, std::optional<DType> gpu) { AutocastBlocks{cpu, gpu}.enter(); },
      nb::arg().none(), nb::arg().none());
}

}  // namespace

void set_python_error() noexcept {
  try {
    throw;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const Error& error) {
    set_error(error);
  } catch (const std::bad_alloc&) {
    set_error(caught_error());
  } catch (const std::exception& error) {
    PyErr_SetString(error_types[0], error.what());
  }
}

}  // namespace taper::python

NB_MODULE(_C, module) {
  using namespace taper::python;
  nb::set_leak_warnings(false);  // Tensors in a script's global variables are still alive at exit.
  module.attr("__version__") = taper::version();

  bind_errors(module);
  bind_dtypes(module);
  bind_generators(module);
  bind_global_settings(module);
  bind_defaults(module);

  bind_interrupts(module);
  bind_size(module);
  bind_tensor(module);
  bind_operators(module);
  bind_program(module);
  bind_lora(module);
  bind_files(module);
  bind_pickling(module);
  bind_shared_memory(module);
  bind_autograd(module);
  bind_transforms(module);
  bind_library(module);
  bind_fake_tensors(module);
  bind_layers(module);
  bind_optimizers(module);
  bind_profiler(module);
  bind_optional_libraries(module);
  bind_hipify(module);
  bind_testing(module);
}
