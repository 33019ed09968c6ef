// In PyTorch the conjugate of a complex tensor is a view. Here it is a copy, which is tied to its source: it
// follows the writes to the source, and refuses writes of its own, which the source would never see.
#pragma once

#include "core/tensor.h"

namespace taper::detail {

// `copy` holds the conjugates of the elements of `source`.
void tie_conjugate(const Tensor& copy, const Tensor& source);

inline bool is_tied_conjugate(const Tensor& t) { return !is_meta(t) && !storage_of(t)->conjugated.expired(); }

}  // namespace taper::detail
