// Reading calibration data from files of tensors.
#pragma once

#include <taper/program.h>

#include <string>
#include <vector>

#include "core/value.h"

namespace taper::detail {

// The inputs of as many calls as the files hold. The samples may be stacked along a first dimension of their
// own, or may lie along the model's batch dimension. With no files, there are no calls.
std::vector<Values> read_calibration_files(const Program& program, const std::vector<std::string>& paths);

}  // namespace taper::detail
