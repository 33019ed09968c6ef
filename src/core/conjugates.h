// In PyTorch the conjugate of a complex tensor is a view. Here it is a copy that is tied to its source. The
// copy is refreshed after each write to the source, and cannot be written itself, since the source would not
// change.
#pragma once

#include "core/tensor.h"

namespace taper::detail {

// Ties `copy`, which already holds the conjugates of the elements of `source`, to `source`.
void tie_conjugate(const Tensor& copy, const Tensor& source);

inline bool is_tied_conjugate(const Tensor& t) { return !is_meta(t) && !storage_of(t)->conjugated.expired(); }

}  // namespace taper::detail
