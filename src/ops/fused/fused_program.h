// The parts that the refs of Taper's fused operators share.
#pragma once

#include "core/fused/conv_params.h"
#include "core/fused/fused_program.h"
#include "core/tensor.h"

namespace taper::detail {

// Runs the program as one operator call for each instruction, after casting the inputs to `compute`.
Tensor run_unfused(TensorList inputs, const FusedProgram& program, DType compute = DType::float32);

// Calls aten::convolution with these settings.
Tensor unfused_convolution(const Tensor& input, const Tensor& weight, const Tensor& bias,
                           const ConvParams& conv);

}  // namespace taper::detail
