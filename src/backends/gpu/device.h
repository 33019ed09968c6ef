// The state of an open device, and what each thread keeps for it.
#pragma once

#include <unordered_map>

#include "backends/gpu/allocator.h"
#include "core/device.h"

namespace taper::detail::gpu {

using taper::gpu::Settings;

// A snapshot. set_settings() makes a new one, so its address says whether they have changed.
std::shared_ptr<const Settings> settings();

struct Counters {
  std::atomic<int64_t> kernels_compiled, kernels_read, launches, graphs_captured, graph_replays;
};
extern constinit Counters counters;

class Gpu;

// A stream. Its handle goes to a later one when it dies.
struct Queue {
  Gpu& gpu;
  Handle stream;
  int id;
};

// An event that has been recorded.
struct Marker {
  explicit Marker(const Queue& queue);
  Marker(const Marker&) = delete;
  Marker& operator=(const Marker&) = delete;
  ~Marker();

  Gpu& gpu;
  Handle event;
};

// While a plan runs on a thread, what its calls do that a graph would have to know of.
struct Rehearsal {
  bool needs_host = false;  // Something crossed to or from the CPU, or was drawn there.
  // Only while it is captured: the stream that records, and the memory that the graph must keep.
  Handle capturing = nullptr;
  std::vector<std::shared_ptr<void>> held = {};
};
// Null unless this thread is running a plan that may be captured.
Rehearsal*& rehearsal();
// Call before work that a replay could not repeat.
void note_host_work();

// It lives as long as the process, unless it only compiles.
class Gpu {
 public:
  Gpu(Device device, std::unique_ptr<Driver> driver);

  Device device() const { return device_; }
  Driver& driver() const { return *driver_; }
  Allocator& allocator() { return allocator_; }

  std::shared_ptr<Queue> new_queue();
  const std::shared_ptr<Queue>& default_queue() const { return default_; }
  // This thread's.
  std::shared_ptr<Queue>& current_queue();
  // Where work goes now: that queue's stream, or the one that records a graph.
  Handle stream();
  void synchronize_all();

  Bytes allocate(int64_t bytes);
  // Words on the device that are never written. The latest tables are kept, and are not copied again.
  Tensor table(const std::vector<int64_t>& words);
  // It is compiled, or read from the cache, on first use.
  Handle function(const std::string& name, const std::string& source);

 private:
  Device device_;
  std::unique_ptr<Driver> driver_;
  Allocator allocator_;
  Mutex mutex_, compiling_;
  std::vector<Handle> streams_;  // By id.
  std::vector<int> idle_;
  std::shared_ptr<Queue> default_;
  std::map<std::pair<Handle, std::vector<int64_t>>, Tensor> tables_;
  std::array<std::unordered_map<std::string, Handle>, 2> functions_;  // Without and with line tables.
};

Platform& platform_of(Device::Type type);
// With -1, this thread's current one.
int open_device(Device::Type type, int index);
void set_current_device(Device device);
Gpu& gpu_of(Device device);
// Gives a driver an index that no real device has.
Device add_stand_in(Device::Type type, std::unique_ptr<Driver> driver);

// Between any two devices, on their current streams.
void transfer(std::byte* to, Device to_device, const std::byte* from, Device from_device, int64_t bytes);

}  // namespace taper::detail::gpu
