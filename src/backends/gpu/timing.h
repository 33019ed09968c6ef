// Work on a device as events of a profile.
#pragma once

#include "backends/gpu/device.h"

namespace taper::detail::gpu {

// While a profile is recorded, what is queued during its life becomes an event of that name.
class TimedWork {
 public:
  TimedWork(Gpu& gpu, std::string_view name);
  TimedWork(const TimedWork&) = delete;
  TimedWork& operator=(const TimedWork&) = delete;
  ~TimedWork();

  // Nothing was queued after all.
  void drop() { start_.reset(); }

 private:
  std::string_view name_;
  std::unique_ptr<Marker> start_;
};

}  // namespace taper::detail::gpu
