// A device's memory. A freed block is kept for the stream that it was taken on, whose order makes reuse safe.
#pragma once

#include <map>
#include <set>

#include "backends/gpu/driver.h"
#include "base/file.h"
#include "base/mutex.h"

namespace taper::detail::gpu {

class Allocator {
 public:
  struct Usage {
    int64_t allocated = 0, peak = 0, reserved = 0;
  };

  Allocator(Device device, Driver& driver) : device_(device), driver_(driver) {}

  Bytes allocate(int64_t bytes, Handle stream);
  // Once the block that starts there is freed, its own stream waits for this one.
  void share(std::byte* block, Handle stream);
  void empty_cache();
  Usage usage();
  void reset_peak();

 private:
  void keep(std::byte* block, int64_t size, Handle stream) noexcept;
  void release_kept();

  Device device_;
  Driver& driver_;
  Mutex mutex_;
  // By stream and size. The lowest address is taken first, so that a loop meets the same ones in each round.
  std::map<std::pair<Handle, int64_t>, std::set<std::byte*>> kept_;
  std::map<std::byte*, std::set<Handle>> shared_;
  Usage usage_;
  int64_t highest_ = 0;  // A peak that is never reset.
};

}  // namespace taper::detail::gpu
