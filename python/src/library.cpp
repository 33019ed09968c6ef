// Binds custom operators, for taper.library, and the FLOP counter, for taper.utils.flop_counter.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "graph/cost.h"

namespace taper::python {
namespace {

// Wraps a Python callable as an operator's kernel, shape function or gradient. The callable receives a tuple
// of the operator's arguments, followed by any lists of tensors. None gives a null function.
template <class Function>
Function wrap_callable(nb::handle function) {
  if (function.is_none()) return nullptr;
  return [held = hold(function)](const library::Arguments& arguments, const auto&... more) {
    const nb::gil_scoped_acquire locked;
    nb::list given;
    for (const library::Argument& argument : arguments) given.append(to_python(argument.value_()));
    return nb::cast<TensorList>(call_python(held.get(), nb::tuple(given), more...));
  };
}

// The active FLOP counters of this thread, innermost last. Dispatch modes must be destroyed in the reverse
// order of their creation, so Python objects, which can die in any order, do not own the counters.
thread_local std::vector<std::unique_ptr<FlopCounter>> flop_counters;

}  // namespace

void bind_library(nb::module_& module) {
  module.def(
      "_define",
      [](const std::string& schema, nb::handle kernel, nb::handle shape, nb::handle gradient) {
        library::define({schema, wrap_callable<library::Kernel>(kernel),
                         wrap_callable<library::Kernel>(shape),
                         wrap_callable<decltype(library::Definition::gradient)>(gradient)});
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
    flop_counters.push_back(std::make_unique<FlopCounter>());
  });
  module.def("_stop_counting", [] {
    check(!flop_counters.empty() && dispatch_state().mode == flop_counters.back().get(),
          "this thread is not counting FLOPs");
    nb::dict counts;
    for (const auto& [name, flops] : flop_counters.back()->by_operator) counts[to_str(name)] = flops;
    flop_counters.pop_back();
    return counts;
  });
}

}  // namespace taper::python
