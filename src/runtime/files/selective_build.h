// The C++ source that a selective build compiles, so that its library or executable holds only what some
// models need. The taper-select tool writes this source during the build.
#pragma once

#include <string>
#include <vector>

namespace taper::detail {

// Defines all_ops() as the list of the operators that a loader looks up by name for these models. The linker
// finds the operators that those call, and drops the rest.
std::string operator_list_source(const std::vector<std::string>& model_paths);

// Defines taper::load_embedded(), and has the assembler include the model's file.
std::string embedded_model_source(const std::string& model_path);

}  // namespace taper::detail
