// The drivers for CUDA and HIP.
#include "gpu/driver.h"

namespace taper::detail::gpu {

Platform& cuda_platform() { fail("this build has no CUDA driver"); }
Platform& hip_platform() { fail("this build has no HIP driver"); }

}  // namespace taper::detail::gpu
