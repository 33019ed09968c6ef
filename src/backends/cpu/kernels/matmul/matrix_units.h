// Whether the micro-kernels for a CPU's matrix units may be used. Those instructions are new, and emulators
// and hypervisors have got them wrong. So each kernel must first match a plain matmul on this machine.
#pragma once

#include "backends/cpu/kernels/kernels.h"

namespace taper::detail::cpu {

// Runs a kernel for bytes or for bfloat16 on a small matmul that has whole and partial tiles, and compares
// its results with plain sums.
bool matches_plain_matmul(const MicroKernel& kernel);

// Asks the system for the matrix units and checks the kernel, on the first call for that kernel's format.
bool is_verified(const MicroKernel& kernel);

// Returns the kernel that large matmuls of bytes or of bfloat16 take on this machine. It is a matrix unit's
// if there is one, and null if the format has no kernel.
const MicroKernel* fastest_micro_kernel(NumberFormat left);

}  // namespace taper::detail::cpu
