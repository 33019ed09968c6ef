// Mixed precision, as in torch.autocast.
#pragma once

#include <taper/tensor.h>

#include <optional>

namespace taper {

// Turns autocast on for the calling thread while the guard lives. Matmuls and convolutions then run in low
// precision, and operators that need float32 run in float32, by PyTorch's rules for the CPU. Loaded programs
// follow the guard too. Backward passes do not.
class AutocastGuard {
 public:
  // `device` chooses between the CPU and all GPUs. `dtype` is bfloat16 or float16. With `enabled` false, the
  // guard turns off the autocast of an outer guard.
  explicit AutocastGuard(Device device = {}, DType dtype = DType::bfloat16, bool enabled = true);
  // A guard cannot be copied.
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;
  ~AutocastGuard();

 private:
  std::optional<DType> cpu_before_, gpu_before_;
};

// Returns whether autocast is on for the calling thread and this kind of device.
bool is_autocast_enabled(Device device = {});

}  // namespace taper
