// The memory of fake devices, which is only counted.
#pragma once

#include <taper/fake.h>

#include "base/mutex.h"
#include "core/backend.h"

namespace taper::detail {

// The counts of one FakeTensorMode.
class FakeMemory {
 public:
  // `bytes` is negative for a block that is freed.
  void add(const std::string& device, int64_t bytes);
  std::map<std::string, MemoryUsage> usage();
  void reset_peak(const std::string& device);

 private:
  Mutex mutex_;
  std::map<std::string, MemoryUsage> usage_;
};

// The counts of this thread's innermost FakeTensorGuard, or null.
std::shared_ptr<FakeMemory>& current_fake_memory();

// Returns a block at an address that no other block has, and that cannot be read.
Allocation allocate_fake(Device device, int64_t bytes);

}  // namespace taper::detail
