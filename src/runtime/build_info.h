// How this library was built, beyond its version, and what it uses of this machine.
#pragma once

#include <string>
#include <vector>

namespace taper::detail {

// Returns the name and version of the C++ compiler.
const char* compiler();

// Returns the dtypes whose large matmuls take the CPU's matrix units.
std::vector<std::string> matrix_unit_dtypes();

}  // namespace taper::detail
