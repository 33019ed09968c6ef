// Writing a program as .pt2, .taper or ONNX.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

bool is_program_file_name(const std::string& path);

// `model` holds the present weights and mode, as Instance::snapshot() gives them. The extension chooses the
// format.
void save_program(const Exported& model, const std::string& path);

}  // namespace taper::detail
