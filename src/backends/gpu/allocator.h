// The caching allocator of a device's memory. A freed block is cached for the stream that it was allocated
// on. A stream runs its work in order, so that stream can reuse the block at once.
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
    int64_t allocated = 0;  // The bytes in use.
    int64_t peak = 0;       // The maximum of `allocated` since reset_peak().
    int64_t reserved = 0;   // The bytes in use or cached.
  };

  Allocator(Device device, Driver& driver) : device_(device), driver_(driver) {}

  Bytes allocate(int64_t bytes, Handle stream);
  // Notes that another stream uses the block. When the block is freed, its own stream waits for that one.
  void share(std::byte* block, Handle stream);
  void empty_cache();
  Usage usage();
  void reset_peak();

 private:
  // These two need `mutex_` to be held. The first returns null if the device is out of memory.
  std::byte* allocate_from_driver(int64_t size);
  void release_cached();
  void cache(std::byte* block, int64_t size, Handle stream) noexcept;

  Device device_;
  Driver& driver_;
  Mutex mutex_;
  // The free blocks, by stream and size. The lowest address is reused first, so that each iteration of a loop
  // gets the same addresses and can replay a captured graph.
  std::map<std::pair<Handle, int64_t>, std::set<std::byte*>> cached_;
  std::map<std::byte*, std::set<Handle>> other_streams_;  // By block. See share().
  Usage usage_;
  int64_t all_time_peak_ = 0;
};

}  // namespace taper::detail::gpu
