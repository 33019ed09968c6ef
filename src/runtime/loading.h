// From a file's bytes to a Program.
#pragma once

#include <taper/program.h>

#include "graph/exported.h"

namespace taper::detail {

// Reads a .pt2 or .taper file, and leaves the check for missing operators to its caller.
Exported read_exported(const std::string& path, const LoadOptions& options);
// `name` stands for the file in errors.
Program load_bytes(Bytes bytes, const std::string& name, const LoadOptions& options);

// Control characters are replaced, so that text from a file cannot steer a terminal.
void print_warning(const std::string& subject, const std::string& warning);

}  // namespace taper::detail
