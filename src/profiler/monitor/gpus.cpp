#include "profiler/monitor/gpus.h"

#include <dlfcn.h>

#include <array>
#include <cstdint>

#include "base/shared_library.h"

namespace taper::monitor {
namespace {

using Readers = std::vector<std::function<GpuLoad()>>;

// A function of either library. Each returns 0 for success, which a missing one never has.
template <class... Parameters>
auto function_of(void* library, const char* name) {
  const auto function = reinterpret_cast<int (*)(Parameters...)>(library ? dlsym(library, name) : nullptr);
  return [function](Parameters... arguments) { return function && function(arguments...) == 0; };
}

void add_nvidia(Readers& readers) {
  void* const nvml = detail::open_shared_library("libnvidia-ml.so.1");
  unsigned count = 0;
  if (!function_of<>(nvml, "nvmlInit_v2")() || !function_of<unsigned*>(nvml, "nvmlDeviceGetCount_v2")(&count))
    return;
  const auto rates_of = function_of<void*, unsigned*>(nvml, "nvmlDeviceGetUtilizationRates");
  const auto memory_of = function_of<void*, unsigned long long*>(nvml, "nvmlDeviceGetMemoryInfo");
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    const bool is_open = function_of<unsigned, void**>(nvml, "nvmlDeviceGetHandleByIndex_v2")(index, &device);
    readers.emplace_back([=] {
      GpuLoad load;
      std::array<unsigned, 2> rates{};             // Of the processors, and of the memory.
      std::array<unsigned long long, 3> memory{};  // Total, free and used.
      if (is_open && rates_of(device, rates.data())) load.percent = rates[0];
      if (is_open && memory_of(device, memory.data())) load.memory_bytes = static_cast<double>(memory[2]);
      return load;
    });
  }
}

void add_amd(Readers& readers) {
  constexpr int kVram = 0;
  void* smi = nullptr;
  // The number after its name follows ROCm's releases.
  for (const char* name : {"librocm_smi64.so", "librocm_smi64.so.1", "librocm_smi64.so.7",
                           "librocm_smi64.so.6", "librocm_smi64.so.5", "/opt/rocm/lib/librocm_smi64.so"})
    smi = smi ? smi : detail::open_shared_library(name);
  uint32_t count = 0;
  if (!function_of<uint64_t>(smi, "rsmi_init")(0) ||
      !function_of<uint32_t*>(smi, "rsmi_num_monitor_devices")(&count))
    return;
  const auto busy_of = function_of<uint32_t, uint32_t*>(smi, "rsmi_dev_busy_percent_get");
  const auto memory_of = function_of<uint32_t, int, uint64_t*>(smi, "rsmi_dev_memory_usage_get");
  for (uint32_t device = 0; device < count; ++device) {
    readers.emplace_back([=] {
      GpuLoad load;
      if (uint32_t percent = 0; busy_of(device, &percent)) load.percent = percent;
      if (uint64_t used = 0; memory_of(device, kVram, &used)) load.memory_bytes = static_cast<double>(used);
      return load;
    });
  }
}

}  // namespace

Readers find_gpus() {
  Readers readers;
  add_nvidia(readers);
  add_amd(readers);
  return readers;
}

}  // namespace taper::monitor
