// Binds the functions behind taper.lora.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace taper::python {

// The GIL is kept, as replacing a model drops parameters that may hold Python's hooks.
void bind_lora(nb::module_& module) {
  module.def("_lora_add", [](const Program& program, const std::vector<std::string>& targets, int64_t rank,
                             double alpha, double dropout, bool use_rslora) {
    lora::add(program, targets, {rank, alpha, dropout, use_rslora});
  });
  module.def("_lora_merge",
             [](const Program& program, bool dequantize) { lora::merge(program, dequantize); });
  module.def("_lora_remove", [](const Program& program) { lora::remove(program); });
  module.def("_lora_save",
             [](const Program& program, nb::handle folder) { lora::save(program, path_of(folder)); });
  module.def("_lora_load", [](const Program& program, nb::handle folder, bool trainable) {
    lora::load(program, path_of(folder), trainable);
  });
  module.def("_with_cross_entropy", lora::with_cross_entropy);
}

}  // namespace taper::python
