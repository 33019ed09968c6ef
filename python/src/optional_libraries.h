// The bindings of the libraries that a build can leave out.
#pragma once

#include <nanobind/nanobind.h>

namespace taper::python {

// Adds the submodules `_gpu`, `_distributed` and `_text`, each if the build has that library.
// taper/_optional.py stands in for a submodule that is absent.
void bind_optional_libraries(nanobind::module_& module);

// Each of these functions is defined only in a build that has its library.
void bind_distributed(nanobind::module_ module);
void bind_gpu(nanobind::module_ module);
void bind_text(nanobind::module_ module);

}  // namespace taper::python
