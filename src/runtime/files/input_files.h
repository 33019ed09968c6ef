// Reading the inputs of a program's call from files of tensors.
#pragma once

#include <taper/program.h>

#include <string>
#include <vector>

#include "core/value.h"

namespace taper::detail {

// The flattened inputs of one call. A named tensor goes to the input of that name, and unnamed tensors go to
// the remaining inputs in order. The shapes are not checked. With no files, the result is the archive's
// sample inputs.
Values read_input_files(const Program& program, const std::vector<std::string>& paths);

}  // namespace taper::detail
