// Prints pointwise operations and fused programs as source code.
#pragma once

#include "backends/gpu/codegen/kernel.h"
#include "core/fused/fused_program.h"

namespace taper::detail::gpu {

// Whether the operation has GPU code for that compute type. `p` is its first constant, which selects the
// function if the operation is a special function.
bool supports_op(PointwiseOp op, DType compute, double p);
// Returns an expression that applies the operation to the operands, which are expressions too. It adds to the
// kernel the helper functions and the constants that the expression needs.
std::string print_op(Kernel& kernel, PointwiseOp op, const std::vector<std::string>& operands,
                     const PointwiseConstants& constants = kUnit);

bool supports_program(const FusedProgram& program, DType compute);
// Returns the statements of a fused program that has no reductions. On entry `values` holds an expression for
// each input. The name of each instruction's result is appended to it, so the last is the program's result.
std::string print_program(Kernel& kernel, const FusedProgram& program, std::vector<std::string>& values);
// Returns the statement of one instruction, and appends its result's name to `values`.
std::string print_instruction(Kernel& kernel, const FusedProgram::Instruction& instruction,
                              std::vector<std::string>& values);

// Returns the expression with which a reduction by add, mul, maximum or minimum starts.
std::string_view identity_element(PointwiseOp op, DType compute);

// These do for a special function what supports_op() and print_op() do. `function` is a value of the enum
// Special. A function of one argument ignores `b`.
bool supports_special(int64_t function);
std::string print_special(Kernel& kernel, int64_t function, const std::string& a, std::string b);

}  // namespace taper::detail::gpu
