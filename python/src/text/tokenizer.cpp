#include "text_bindings.h"

namespace taper::python {

void bind_tokenizer(nb::module_& /*module*/, ModelClass& /*model*/) {}

}  // namespace taper::python
