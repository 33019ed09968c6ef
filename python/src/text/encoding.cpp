#include "text_bindings.h"

namespace taper::python {

void bind_encoding(nb::module_& /*module*/, ModelClass& /*model*/) {}

}  // namespace taper::python
