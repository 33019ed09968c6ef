// Reads the load of each GPU from NVIDIA's or AMD's management library, if the host has one.
#pragma once

#include <functional>
#include <optional>
#include <vector>

namespace taper::monitor {

// The load of a whole device, whichever processes cause it. A value is absent if the device does not report
// it.
struct GpuLoad {
  std::optional<double> percent;
  std::optional<double> memory_bytes;
};

using GpuReader = std::function<GpuLoad()>;

// Returns a reader for each device. NVIDIA's devices come first.
std::vector<GpuReader> find_gpus();

}  // namespace taper::monitor
