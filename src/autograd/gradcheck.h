// The parts of gradcheck() that also check other ways to compute a Jacobian.
#pragma once

#include <taper/autograd.h>

#include "base/function_ref.h"

namespace taper::detail {

// Concatenates the elements of the floating-point and complex tensors into one float64 vector.
Tensor flatten_all(const TensorList& tensors);

// Compares a Jacobian with finite differences. `jacobian_of` gets flatten_all() of the outputs, and the
// inputs that require grad. It returns a row for each element of the first, and a column for each of the
// second.
void check_jacobian(const TensorFunction& function, const TensorList& inputs,
                    const autograd::Tolerance& tolerance,
                    FunctionRef<Tensor(const Tensor&, const TensorList&)> jacobian_of);

}  // namespace taper::detail
