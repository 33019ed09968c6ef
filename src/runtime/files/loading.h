// From a file's bytes to a Program.
#pragma once

#include <taper/program.h>

#include "graph/exported.h"

namespace taper::detail {

// Reads a .pt2 or .taper file. The model may need operators that Taper lacks, which make_program() refuses.
Exported read_exported(const std::string& path, const LoadOptions& options);
// Starts a session of the model on the device that the options name, and optimizes it. Errors name the
// program by `name`.
Program make_program(Exported model, const std::string& name, const LoadOptions& options);
// Does both for the bytes of a file, and prints the model's warnings.
Program load_bytes(Bytes bytes, const std::string& name, const LoadOptions& options);

// Prints on standard error. Control characters are replaced, so that text from a file cannot steer a
// terminal.
void print_warning(const std::string& subject, const std::string& warning);

}  // namespace taper::detail
