// Mixed precision.
#pragma once

#include <taper/tensor.h>

#include <optional>

namespace taper {

// While it lives, this thread's products take `dtype`, which is bfloat16 or float16, and the operators that
// need float32 take that, by PyTorch's rules for that device. Programs follow it too. Backward passes do not.
class AutocastGuard {
 public:
  explicit AutocastGuard(Device device = {}, DType dtype = DType::bfloat16, bool enabled = true);
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;
  ~AutocastGuard();

 private:
  std::optional<DType> cpu_before_, gpu_before_;
};

bool is_autocast_enabled(Device device = {});

}  // namespace taper
