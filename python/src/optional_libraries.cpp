// This is the only file of the module that reads the options TAPER_DISTRIBUTED, TAPER_GPU and TAPER_TEXT. A
// function that is called only in a discarded branch of `if constexpr` needs no definition.
#include "optional_libraries.h"

namespace taper::python {

void bind_optional_libraries([[maybe_unused]] nanobind::module_& module) {
  if constexpr (TAPER_HAS_DISTRIBUTED) bind_distributed(module.def_submodule("_distributed"));
  if constexpr (TAPER_HAS_GPU) bind_gpu(module.def_submodule("_gpu"));
  if constexpr (TAPER_HAS_TEXT) bind_text(module.def_submodule("_text"));
}

}  // namespace taper::python
