#include "text_bindings.h"

namespace taper::python {

void bind_chat(nb::module_& /*module*/, ModelClass& /*model*/) {}

}  // namespace taper::python
