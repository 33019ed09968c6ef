// How this library was built, beyond its version, and what it uses of this machine.
#pragma once

#include <string>
#include <vector>

namespace taper::detail {

// Returns the name and version of the C++ compiler.
const char* compiler();

// Returns the names of the micro-kernels that large matmuls of bytes and of bfloat16 take.
std::vector<std::string> low_precision_kernels();

}  // namespace taper::detail
