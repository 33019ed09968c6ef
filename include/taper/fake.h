// Fake tensors, which have a shape and a device but no values, for planning a job's memory without its GPU.
#pragma once

#include <taper/tensor.h>

#include <map>
#include <memory>
#include <string>

namespace taper {

namespace detail {
class FakeMemory;
}

// The bytes that tensors take on one device.
struct MemoryUsage {
  // The bytes in use now.
  int64_t allocated = 0;
  // The most that were in use at one time.
  int64_t peak = 0;
};

// Counts the memory of the fake tensors that are made under its FakeTensorGuard. Copies share the counts.
class FakeTensorMode {
 public:
  // Starts with no memory in use.
  FakeTensorMode();

  // Returns the usage of each device that has been used, by a name such as "cuda:0".
  std::map<std::string, MemoryUsage> memory_usage() const;
  // Lowers a device's peak to what is in use now.
  void reset_peak_memory(const std::string& device) const;

 private:
  friend class FakeTensorGuard;

  std::shared_ptr<detail::FakeMemory> memory_;
};

// While the guard lives, every device that the calling thread names is fake, and so is the CPU that factories
// default to. A fake GPU needs no hardware and no driver. Operators, programs, backward passes and optimizers
// check and allocate as they do on the real device, but compute nothing. Reading a value throws Error.
class FakeTensorGuard {
 public:
  // `mode` counts the memory.
  explicit FakeTensorGuard(const FakeTensorMode& mode);
  // A guard cannot be copied.
  FakeTensorGuard(const FakeTensorGuard&) = delete;
  FakeTensorGuard& operator=(const FakeTensorGuard&) = delete;
  ~FakeTensorGuard();

 private:
  std::shared_ptr<detail::FakeMemory> memory_before_;
  Device device_before_;
  bool was_fake_;
};

}  // namespace taper
