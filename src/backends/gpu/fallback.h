// Running on the CPU an operator that has no kernel on a device.
#pragma once

#include <map>

#include "core/dispatch/op.h"

namespace taper::detail::gpu {

// As Backend::run_on_host().
TensorList run_on_cpu(const Op& op, std::span<const Value> arguments, Device device,
                      FunctionRef<TensorList(const Values&)> kernel);

std::map<std::string, int64_t> fallback_counts();

void warn(const std::string& warning);
// Gets the warnings. Without it, they go to standard error.
extern constinit std::atomic<void (*)(const std::string&)> warning_handler;

}  // namespace taper::detail::gpu
