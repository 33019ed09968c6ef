// Copying memory between devices, without going through an operator.
#pragma once

#include <map>
#include <memory>

#include "core/backend.h"

namespace taper::detail {

// Copies between any two devices.
void copy_bytes(std::byte* to, Device to_device, const std::byte* from, Device from_device, int64_t bytes);

// Copies tensors to a device. It copies whole storages, each once, so tensors that shared memory still do.
class DeviceCopier {
 public:
  explicit DeviceCopier(Device device) : device_(device) {}

  // Returns `t` itself if it is already on the device, is a wrapped number, or has no data.
  Tensor operator()(const Tensor& t);

 private:
  Device device_;
  std::map<std::shared_ptr<Storage>, std::shared_ptr<Storage>> copies_;
};

// Copies one tensor to a device, with its strides. Only the part of the storage that `t` spans is copied.
Tensor moved(const Tensor& t, Device device);

}  // namespace taper::detail
