// Keeping a command from writing over the files that it reads.
#pragma once

#include <string>
#include <vector>

namespace taper::detail {

// Throws if an output leads to the same file as an input, a shard of an input, or another output. Empty paths
// are ignored.
void check_no_overwriting(const std::vector<std::string>& outputs, const std::vector<std::string>& inputs);

}  // namespace taper::detail
