// Brings a changed model into the form that a .pt2 archive can hold.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

// Replaces each of Taper's own operators by PyTorch's, and makes a weight of each constant tensor. It throws
// if an operator has no such form, as those of quantized layers do not.
void lower_for_pt2(Exported& model);

}  // namespace taper::detail
