// Compiles kernels with NVRTC and hipRTC for an open device. driver.h declares the functions that compile for
// a named architecture, with no device.
#pragma once

#include "backends/gpu/driver.h"
#include "backends/gpu/drivers/library.h"

namespace taper::detail::gpu {

// The newest HIP runtime that is installed. ROCm's other libraries are loaded from its folder.
const Library& hip_runtime_library();
inline constexpr const char* kInstallRocm = "Install ROCm's HIP runtime, or set ROCM_PATH to its folder";

// In both functions `capability` is a compute capability such as 90, and `cuda_version` is the major version
// of CUDA that the device's driver supports.

// Returns the name and version of the NVRTC for that device, or an empty string if none is installed.
std::string nvrtc_name(int capability, int cuda_version);
// Returns a cubin. If the device is newer than NVRTC, it returns PTX, which the driver compiles when it
// loads.
std::string compile_for_cuda_device(const Source& source, int capability, int cuda_version);

}  // namespace taper::detail::gpu
