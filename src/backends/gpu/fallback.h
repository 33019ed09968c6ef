// The fallback for an operator that has no kernel on a GPU: running it on the CPU.
#pragma once

#include <map>

#include "core/dispatch/op.h"

namespace taper::detail::gpu {

// Implements Backend::run_on_host(). It warns the first time for each operator.
TensorList run_on_cpu(const Op& op, std::span<const Value> arguments, Device device,
                      FunctionRef<TensorList(const Values&)> kernel);

// How many times each operator has fallen back.
std::map<std::string, int64_t> fallback_counts();

void warn(const std::string& warning);
// A front end may set this to receive the warnings, which otherwise go to standard error.
extern constinit std::atomic<void (*)(const std::string&)> warning_handler;

}  // namespace taper::detail::gpu
