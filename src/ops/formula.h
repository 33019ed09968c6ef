// What the operators that carry a formula share.
#pragma once

#include "cpu/formula.h"
#include "ops/support.h"

namespace taper::detail {

// The formula as one operator for each instruction, in float32. With no instructions it is the first input.
Tensor run_stepwise(TensorList values, const cpu::Code& code, DType compute = DType::float32);

}  // namespace taper::detail
