// Timing a device's work for the profiler.
#pragma once

#include "backends/gpu/device.h"

namespace taper::detail::gpu {

// While a profile is being recorded, the work that is queued during this object's lifetime becomes an event.
class TimedWork {
 public:
  TimedWork(Gpu& gpu, std::string_view name);
  TimedWork(const TimedWork&) = delete;
  TimedWork& operator=(const TimedWork&) = delete;
  ~TimedWork();

  // Cancels the event, if nothing was queued after all.
  void drop() { start_.reset(); }

 private:
  std::string_view name_;
  std::unique_ptr<Marker> start_;
};

}  // namespace taper::detail::gpu
