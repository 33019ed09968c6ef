// Capturing a plan's launches as a graph, and launching that in their place.
#pragma once

#include "backends/gpu/device.h"

namespace taper::detail::gpu {

// As Backend::run_plan().
void run_or_replay(Gpu& gpu, std::shared_ptr<void>& recordings, std::vector<std::byte*> addresses,
                   FunctionRef<void()> calls);

}  // namespace taper::detail::gpu
