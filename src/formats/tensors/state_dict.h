// Loading a state dict into the tensors of a program or a module.
#pragma once

#include <taper/io.h>

namespace taper::detail {

// Copies each tensor of `state` into the tensor of `own` that has its name. On any mismatch it throws, and
// changes nothing. With `strict`, both must have the same names.
IncompatibleKeys copy_state_dict(const TensorDict& own, const TensorDict& state, bool strict);

}  // namespace taper::detail
