// Deciding which device a call runs on, and whether it needs a kernel there. The back ends of GPUs and of
// fake devices share these rules.
#pragma once

#include "core/dispatch/op.h"

namespace taper::detail {

struct CallPlacement {
  // Where the results go: the device that the call names, or else that of its tensors, or else
  // dispatch_state().device. It is the meta device if the call has no data to work on.
  Device device;
  bool reads_gpu = false;  // Some argument is on a GPU.
};

// Raises an Error if the tensors are on devices that cannot be combined.
CallPlacement place(const Op& op, std::span<const Value> arguments);

// Whether the operator's own rules work on any device. They do if they read no element themselves, but take a
// view, read a size, or call other operators.
bool is_device_neutral(const Op& op);

// A ref may make a result on the CPU, from numbers alone. This moves such results to the call's device.
void move_results(const Op& op, std::span<Value> results, Device device);

// The bytes that a GPU's allocator sets aside for a request. They are one of eight sizes for each power of
// two, so that at most a ninth of a large block is wasted.
int64_t gpu_block_size(int64_t bytes);

}  // namespace taper::detail
