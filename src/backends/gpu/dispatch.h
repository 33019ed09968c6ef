// The core's way into this library is taper_gpu_accelerator(), in core/device.h.
#pragma once

namespace taper::detail::gpu {

// From now on every call is looked at. Opening a device does this too.
void start_dispatching();

}  // namespace taper::detail::gpu
