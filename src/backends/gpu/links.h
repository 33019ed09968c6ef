// The GPUs' streams and rings, for distributed training. drivers/nccl.cpp implements them.
#pragma once

#include "core/device_links.h"

namespace taper::detail::gpu {

DeviceLinks& device_links();

}  // namespace taper::detail::gpu
