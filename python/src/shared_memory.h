// The part of the extension module that taper/_sharing.py is built on.
#pragma once

#include <nanobind/nanobind.h>

namespace taper::python {

void bind_shared_memory(nanobind::module_& module);

}  // namespace taper::python
