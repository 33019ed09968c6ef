// Opening what the user names: a model, and files of inputs for it.
#pragma once

#include "cli/commands.h"
#include "core/value.h"

namespace taper::cli {

Program open_program(const Options& options);

// Of one call. Named files go to their inputs, and unnamed tensors to the remaining ones in order. With no
// files it is the archive's sample.
detail::Values read_inputs(const Program& program, const std::vector<std::string>& paths);

// Of as many calls as the files hold. Those lie along a first dimension of their own, or along the batch.
std::vector<detail::Values> read_calls(const Program& program, const std::vector<std::string>& paths);

// One call, which on a GPU is waited for.
void run_to_the_end(const Program& program, const detail::Values& inputs);

}  // namespace taper::cli
