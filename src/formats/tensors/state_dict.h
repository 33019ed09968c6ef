// Loading a state dict into the tensors of a program or a module.
#pragma once

#include <taper/io.h>

namespace taper::detail {

// Copies the values in, or on any mismatch changes nothing. With `strict` the names must be the same.
IncompatibleKeys copy_state_dict(const TensorDict& own, const TensorDict& state, bool strict);

}  // namespace taper::detail
