// An open GPU, with its driver, allocator, streams and compiled kernels.
#pragma once

#include <unordered_map>

#include "backends/gpu/allocator.h"
#include "core/device.h"

namespace taper::detail::gpu {

using taper::gpu::Settings;

// The current settings. set_settings() replaces the object, so comparing addresses shows whether they
// changed.
std::shared_ptr<const Settings> settings();

// What gpu::get_statistics() reports.
struct Counters {
  std::atomic<int64_t> kernels_compiled;
  std::atomic<int64_t> kernels_read;
  std::atomic<int64_t> launches;
  std::atomic<int64_t> graphs_captured;
  std::atomic<int64_t> graph_replays;
};
extern constinit Counters counters;

class Gpu;

// What a public Stream points to. The driver's stream is never destroyed: a later Queue reuses it.
struct Queue {
  Gpu& gpu;
  Handle stream;
  int id;
};

// An event that was recorded at the end of a stream.
struct Marker {
  explicit Marker(const Queue& queue);
  Marker(const Marker&) = delete;
  Marker& operator=(const Marker&) = delete;
  ~Marker();

  Gpu& gpu;
  Handle event;
};

// Watches a run of a plan, to learn whether the run can be captured as a graph, or while it is being
// captured.
struct CaptureState {
  // The run did something that a graph cannot repeat, such as a copy to the host or a draw of random numbers.
  bool needs_host = false;
  // During a capture: the stream that records the graph, and the memory that the graph must keep alive.
  Handle capturing = nullptr;
  std::vector<std::shared_ptr<void>> held = {};
};
// Null unless this thread is running a plan that may be captured.
CaptureState*& capture_state();
inline bool is_capturing() { return capture_state() && capture_state()->capturing; }
// Call this before work that a replay could not repeat. During a capture it raises an Error, which ends that.
void note_host_work();

// A device, once opened, lives as long as the process.
class Gpu {
 public:
  Gpu(Device device, std::unique_ptr<Driver> driver);

  Device device() const { return device_; }
  Driver& driver() const { return *driver_; }
  Allocator& allocator() { return allocator_; }

  std::shared_ptr<Queue> new_queue();
  const std::shared_ptr<Queue>& default_queue() const { return default_; }
  // This thread's current queue on the device.
  std::shared_ptr<Queue>& current_queue();
  // The stream to launch work on: the current queue's, or the one that is recording a graph.
  Handle stream();
  void synchronize_all();

  Bytes allocate(int64_t bytes);
  // Returns a read-only copy of `words` on the device. Recent tables are cached, so most need no upload.
  Tensor table(const std::vector<int64_t>& words);
  // Returns the kernel with that source. On first use it is compiled, or read from the cache on disk.
  Handle function(const std::string& name, const std::string& source);

 private:
  Device device_;
  std::unique_ptr<Driver> driver_;
  Allocator allocator_;
  Mutex mutex_;                  // Guards the members below.
  Mutex compiling_;              // Held during a compilation, so that two threads do not compile one kernel.
  std::vector<Handle> streams_;  // By a Queue's id.
  std::vector<int> idle_;        // The ids that no Queue has.
  std::shared_ptr<Queue> default_;
  std::map<std::pair<Handle, std::vector<int64_t>>, Tensor> tables_;
  // By source. The second map has the kernels that were compiled with line tables for a debugger.
  std::array<std::unordered_map<std::string, Handle>, 2> functions_;
};

Platform& platform_of(Device::Type type);
// Opens a device if need be, and returns its index. An index of -1 means this thread's current device.
int open_device(Device::Type type, int index);
void set_current_device(Device device);
Gpu& gpu_of(Device device);
// Registers a driver that has no hardware, such as the one that collects kernels for `taper compile`. It gets
// an index that no real device has.
Device add_stand_in(Device::Type type, std::unique_ptr<Driver> driver);

// Copies between two GPUs, or between a GPU and the host, on the current streams.
void transfer(std::byte* to, Device to_device, const std::byte* from, Device from_device, int64_t bytes);

}  // namespace taper::detail::gpu
