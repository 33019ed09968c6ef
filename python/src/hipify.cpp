// The translator from CUDA to HIP.
#include <taper/hipify.h>

#include "bindings.h"

namespace taper::python {

void bind_hipify(nb::module_& module) {
  module.def("_hipify_text", [](const nb::bytes& source, nb::handle /*settings*/) {
    const std::string text = taper::hipify::translate({source.c_str(), source.size()}).text;
    return nb::make_tuple(nb::bytes(text.data(), text.size()), nb::list());
  });
}

}  // namespace taper::python
