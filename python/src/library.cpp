// What taper.library and the FLOP counter are made of.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "graph/cost.h"

namespace taper::python {
namespace {

// Calls a Python function with the tuple of the arguments, and then any lists of tensors. None gives no
// function.
template <class Function>
Function from_python(nb::handle function) {
  if (function.is_none()) return nullptr;
  return [held = hold(function)](const library::Arguments& arguments, const auto&... more) {
    const nb::gil_scoped_acquire locked;
    nb::list given;
    for (const library::Argument& argument : arguments) given.append(to_python(argument.value_()));
    return nb::cast<TensorList>(call_python(held.get(), nb::tuple(given), more...));
  };
}

// Modes nest on each thread, however Python's objects come and go.
thread_local std::vector<std::unique_ptr<FlopCounter>> counters;

}  // namespace

void bind_library(nb::module_& module) {
  module.def(
      "_define",
      [](const std::string& schema, nb::handle kernel, nb::handle shape, nb::handle gradient) {
        library::define({schema, from_python<library::Kernel>(kernel), from_python<library::Kernel>(shape),
                         from_python<decltype(library::Definition::gradient)>(gradient)});
      },
      nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none());
  module.def("_load_library",
             [](const nb::bytes& path) { return library::load({path.c_str(), path.size()}); });
  module.def("_parameters", [](const std::string& name) {
    nb::list names;
    const Op* op = find_op(name);
    if (!op) fail("there is no operator {}", name);
    for (const Parameter& p : op->parameters) names.append(nb::make_tuple(to_str(p.name), p.keyword_only));
    return names;
  });

  module.def("_start_counting", [] {
    check(Mode::only_observers(), "FLOPs cannot be counted from inside a compiled function");
    counters.push_back(std::make_unique<FlopCounter>());
  });
  module.def("_stop_counting", [] {
    check(!counters.empty() && dispatch_state().mode == counters.back().get(),
          "this thread is not counting FLOPs");
    nb::dict counts;
    for (const auto& [name, flops] : counters.back()->by_operator) counts[to_str(name)] = flops;
    counters.pop_back();
    return counts;
  });
}

}  // namespace taper::python
