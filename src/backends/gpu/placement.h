// Deciding which device a call runs on.
#pragma once

#include "core/dispatch/op.h"

namespace taper::detail::gpu {

struct Placement {
  // Where the results go: the device that the call names, or else that of its tensors, or else
  // dispatch_state().device. It is the meta device if the call has no data to work on.
  Device device;
  bool reads_gpu = false;  // Some argument is on a GPU.
};

// Raises an Error if the tensors are on devices that cannot be combined.
Placement place(const Op& op, std::span<const Value> arguments);

}  // namespace taper::detail::gpu
