// What program.cpp and parts.cpp share.
#pragma once

#include "bindings.h"
#include "runtime/session.h"

namespace taper::python {

void bind_parts(nb::module_& module);

// Returns the root of the Python modules that show the program as a tree, or None if there are none.
nb::object root_module_of(const Program& program);

// Flattens a call's arguments, has `run` compute the results of that mode without the GIL, and nests them.
nb::object call_with_nesting(ProgramSession& session, const nb::tuple& args, const nb::dict& kwargs,
                             bool training, FunctionRef<Values(Values)> run);

}  // namespace taper::python
