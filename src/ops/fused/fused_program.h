// What the operators that carry a formula share.
#pragma once

#include "backends/cpu/kernels/pointwise/fused_program.h"
#include "ops/support/support.h"

namespace taper::detail {

// The formula as one operator for each instruction, in float32. With no instructions it is the first input.
Tensor run_stepwise(TensorList values, const cpu::Code& code, DType compute = DType::float32);

}  // namespace taper::detail
