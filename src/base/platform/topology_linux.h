// Which CPUs share a core, and which share a NUMA node, as Linux reports it.
#pragma once

#include <string>
#include <vector>

namespace taper::detail::platform {

// The functions below read the folders `cpu` and `node` under such a root.
inline constexpr const char* kSystemDevices = "/sys/devices/system";

// The numbers of the CPUs in this thread's affinity mask, in rising order.
std::vector<int> allowed_cpus();

// Returns how many cores those CPUs are hardware threads of, or 0 if the system does not say.
int count_cores(const std::string& root, const std::vector<int>& cpus);

// Returns the NUMA nodes that have memory and at least one of those CPUs.
std::vector<int> memory_nodes_of(const std::string& root, const std::vector<int>& cpus);

}  // namespace taper::detail::platform
