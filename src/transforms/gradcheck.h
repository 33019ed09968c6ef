// Checking forward mode, and derivatives under vmap, against finite differences.
#pragma once

#include <taper/autograd.h>

namespace taper::detail {

// Like gradcheck(), but with the Jacobian from forward mode, from vmap, or from both.
void check_transformed_jacobian(const TensorFunction& function, const TensorList& inputs,
                                const autograd::Tolerance& tolerance, bool is_forward, bool is_batched);

}  // namespace taper::detail
