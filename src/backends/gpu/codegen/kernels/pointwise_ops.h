// Prints pointwise operations and fused programs as source code.
#pragma once

#include "backends/gpu/codegen/kernel.h"
#include "core/fused/fused_program.h"

namespace taper::detail::gpu {

// `p` is the step's first constant, which for a special function says which.
bool has_step(PointwiseOp step, DType compute, double p);
// The step of those expressions, each of which is evaluated once. The kernel gets what that needs.
std::string print_step(Kernel& kernel, PointwiseOp step, const std::vector<std::string>& operands,
                       const PointwiseConstants& constants = kUnit);

bool has_steps(const FusedProgram& program, DType compute);
// Statements for a formula without reductions. `values` starts as the inputs' names, and ends with the
// result's.
std::string print_formula(Kernel& kernel, const FusedProgram& program, std::vector<std::string>& values);
// The same for one instruction.
std::string print_instruction(Kernel& kernel, const FusedProgram::Instruction& instruction,
                              std::vector<std::string>& values);

// The value that add, mul, maximum or minimum leaves any other unchanged with.
std::string_view neutral_of(PointwiseOp step, DType compute);

// Of a Special. One of a single number ignores `b`.
bool has_special(int64_t function);
std::string print_special(Kernel& kernel, int64_t function, const std::string& a, std::string b);

}  // namespace taper::detail::gpu
