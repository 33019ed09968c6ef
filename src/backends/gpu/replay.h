// Capturing a plan's kernel launches as a graph, such as a CUDA graph, and replaying that graph in later
// runs.
#pragma once

#include "backends/gpu/device.h"

namespace taper::detail::gpu {

// Runs `calls`, or replays the graph that was captured from them. The arguments are those of a PlanRun.
void run_or_replay(Gpu& gpu, std::shared_ptr<void>& recordings, std::vector<std::byte*> addresses,
                   FunctionRef<void()> calls);

}  // namespace taper::detail::gpu
