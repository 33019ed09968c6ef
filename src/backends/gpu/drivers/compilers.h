// The run-time compilers, as an open device needs them. driver.h has them for a machine without one.
#pragma once

#include "backends/gpu/driver.h"
#include "backends/gpu/drivers/library.h"

namespace taper::detail::gpu {

// The newest HIP runtime. The rest of ROCm is taken from beside it.
const Library& hip_runtime_library();
inline constexpr const char* kInstallRocm = "Install ROCm's HIP runtime, or set ROCM_PATH to its folder";

// For a device such as 90, whose driver runs that major version of CUDA. The name is empty if there is no
// NVRTC.
std::string nvrtc_name(int capability, int cuda_version);
// A cubin, or PTX for the driver to finish if the device is newer than NVRTC.
std::string compile_for_cuda_device(const Source& source, int capability, int cuda_version);

}  // namespace taper::detail::gpu
