// Binds the parts of tensors and programs that taper/_pickling.py puts into a pickle.
#pragma once

#include <nanobind/nanobind.h>

namespace taper::python {

void bind_pickling(nanobind::module_& module);

}  // namespace taper::python
