#include "profiler/monitor/gpus.h"

#include <array>
#include <cstdint>

#include "base/platform/shared_library.h"

namespace taper::monitor {
namespace {

using detail::platform::SharedLibrary;

// Wraps a function of either library, all of which return 0 for success. The wrapper returns whether the call
// succeeded, and so is false if the library or the function is missing.
template <class... Parameters>
auto vendor_function(const SharedLibrary& library, const char* name) {
  auto* const function = library.find_function<int(Parameters...)>(name);
  return [function](Parameters... arguments) { return function && function(arguments...) == 0; };
}

void add_nvidia_readers(std::vector<GpuReader>& readers) {
  const SharedLibrary nvml = SharedLibrary::open("libnvidia-ml.so.1");
  const auto initialize = vendor_function<>(nvml, "nvmlInit_v2");
  const auto get_count = vendor_function<unsigned*>(nvml, "nvmlDeviceGetCount_v2");
  const auto get_device = vendor_function<unsigned, void**>(nvml, "nvmlDeviceGetHandleByIndex_v2");
  const auto get_rates = vendor_function<void*, unsigned*>(nvml, "nvmlDeviceGetUtilizationRates");
  const auto get_memory = vendor_function<void*, unsigned long long*>(nvml, "nvmlDeviceGetMemoryInfo");
  unsigned count = 0;
  if (!initialize() || !get_count(&count)) return;
  for (unsigned index = 0; index < count; ++index) {
    // A device that cannot be opened still gets a reader, so that the later devices keep their numbers.
    void* device = nullptr;
    const bool is_open = get_device(index, &device);
    readers.emplace_back([=] {
      GpuLoad load;
      if (!is_open) return load;
      std::array<unsigned, 2> rates{};             // The percentages of the processors and of the memory.
      std::array<unsigned long long, 3> memory{};  // The total, the free and the used bytes.
      if (get_rates(device, rates.data())) load.percent = rates[0];
      if (get_memory(device, memory.data())) load.memory_bytes = static_cast<double>(memory[2]);
      return load;
    });
  }
}

// The number at the end of the library's name changes with ROCm's releases.
SharedLibrary open_rocm_smi() {
  for (const char* name : {"librocm_smi64.so", "librocm_smi64.so.1", "librocm_smi64.so.7",
                           "librocm_smi64.so.6", "librocm_smi64.so.5", "/opt/rocm/lib/librocm_smi64.so"}) {
    const SharedLibrary library = SharedLibrary::open(name);
    if (library.is_open()) return library;
  }
  return {};
}

void add_amd_readers(std::vector<GpuReader>& readers) {
  constexpr int kVram = 0;  // RSMI_MEM_TYPE_VRAM
  const SharedLibrary smi = open_rocm_smi();
  const auto initialize = vendor_function<uint64_t>(smi, "rsmi_init");
  const auto get_count = vendor_function<uint32_t*>(smi, "rsmi_num_monitor_devices");
  const auto get_busy = vendor_function<uint32_t, uint32_t*>(smi, "rsmi_dev_busy_percent_get");
  const auto get_memory = vendor_function<uint32_t, int, uint64_t*>(smi, "rsmi_dev_memory_usage_get");
  uint32_t count = 0;
  if (!initialize(0) || !get_count(&count)) return;
  for (uint32_t device = 0; device < count; ++device) {
    readers.emplace_back([=] {
      GpuLoad load;
      uint32_t percent = 0;
      uint64_t used = 0;
      if (get_busy(device, &percent)) load.percent = percent;
      if (get_memory(device, kVram, &used)) load.memory_bytes = static_cast<double>(used);
      return load;
    });
  }
}

}  // namespace

std::vector<GpuReader> find_gpus() {
  std::vector<GpuReader> readers;
  add_nvidia_readers(readers);
  add_amd_readers(readers);
  return readers;
}

}  // namespace taper::monitor
