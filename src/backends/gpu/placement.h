// Which device a call runs on.
#pragma once

#include "core/dispatch/op.h"

namespace taper::detail::gpu {

struct Placement {
  // Where its results go: the device that it names, or its tensors', or else the dispatch_state().device.
  // Meta if it has no data to work on.
  Device device;
  bool reads_gpu = false;
};

// It refuses tensors on devices that do not go together.
Placement place(const Op& op, std::span<const Value> arguments);

}  // namespace taper::detail::gpu
