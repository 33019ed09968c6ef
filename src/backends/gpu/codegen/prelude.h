// All that differs between the three dialects. Kernels are written in what OpenCL C 1.2 and C++ share.
#pragma once

#include <taper/tensor.h>

#include <string>

namespace taper::detail::gpu {

std::string prelude(Device::Type dialect);

}  // namespace taper::detail::gpu
