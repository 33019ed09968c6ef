// The load of each GPU, from NVIDIA's or AMD's management library where the host has one.
#pragma once

#include <functional>
#include <optional>
#include <vector>

namespace taper::monitor {

// Of the whole device, whoever uses it. What a device does not report is absent.
struct GpuLoad {
  std::optional<double> percent, memory_bytes;
};

// A reader for each device, NVIDIA's first.
std::vector<std::function<GpuLoad()>> find_gpus();

}  // namespace taper::monitor
