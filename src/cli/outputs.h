// Keeping a command from writing over what it reads.
#pragma once

#include "cli/commands.h"

namespace taper::cli {

// Refuses an output that is one of the inputs, a shard of one, or another output, under whatever name. Empty
// paths stand for nothing.
void check_outputs(const std::vector<std::string>& outputs, const std::vector<std::string>& inputs);
void check_outputs(const Options& options);

}  // namespace taper::cli
