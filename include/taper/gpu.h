// GPUs: streams, events, memory, settings, and kernels of your own. A program that only moves tensors and
// programs there needs none of this. One that calls it links taper::gpu.
#pragma once

#include <taper/program.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace taper {

namespace detail::gpu {
struct Queue;
struct Marker;
}  // namespace detail::gpu

namespace gpu {

// 0 where there is no driver.
int device_count(Device::Type type);
// Which one this thread means by a name without an index. It starts as the first.
void set_device(Device device);

struct DeviceProperties {
  std::string name;
  std::string architecture;  // Such as "sm_90" or "gfx942". Empty for OpenCL.
  int64_t total_memory = 0;
  int multi_processor_count = 0;
};
DeviceProperties get_device_properties(Device device);

// Waits for all of its streams.
void synchronize(Device device);

// In bytes: of live tensors, the most that those have been, and with the blocks that are kept for reuse.
int64_t memory_allocated(Device device);
int64_t max_memory_allocated(Device device);
int64_t memory_reserved(Device device);
void reset_peak_memory_stats(Device device);
// Gives the kept blocks back to the driver.
void empty_cache(Device device);

class Event;

// Work on one stream runs in order. Copies of a Stream are the same stream.
class Stream {
 public:
  explicit Stream(Device device);

  Device device() const;
  // Different for the streams of a device that are alive together. The default one's is 0.
  int id() const;
  // Whether all its work has finished.
  bool query() const;
  void synchronize() const;
  // Later work on this stream waits, and the caller does not.
  void wait_event(const Event& event) const;
  void wait_stream(const Stream& stream) const;
  bool operator==(const Stream&) const = default;

  // The members that end in an underscore are for Taper's own use.
  explicit Stream(std::shared_ptr<detail::gpu::Queue> queue) : queue_(std::move(queue)) {}
  std::shared_ptr<detail::gpu::Queue> queue_;
};

// Each thread starts on a device's default stream.
Stream default_stream(Device device);
Stream current_stream(Device device);
void set_stream(const Stream& stream);
// For a tensor that was made on another stream: its memory is not reused while this one may still need it.
void record_stream(const Tensor& tensor, const Stream& stream);

// Makes a stream the current one while it lives.
class StreamGuard {
 public:
  explicit StreamGuard(const Stream& stream) : before_(current_stream(stream.device())) {
    set_stream(stream);
  }
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;
  ~StreamGuard() { set_stream(before_); }

 private:
  Stream before_;
};

// A point in a stream's work. Until it is recorded, it counts as reached.
class Event {
 public:
  void record(const Stream& stream);
  bool query() const;
  void synchronize() const;
  // In milliseconds. It waits for both.
  double elapsed_time(const Event& end) const;

  std::shared_ptr<detail::gpu::Marker> marker_;  // For Taper's own use.
};

enum class Attention : uint8_t {
  automatic,  // Taper's flash kernel where it fits and there are over 4 queries, or else plain.
  flash,      // That kernel, or an error.
  vendor,     // The vendor's library, or an error.
  plain,      // Two products and a softmax, which hold all the scores.
};

// For the whole process. docs/gpu.md says more of each.
struct Settings {
  bool vendor_libraries = true;
  // Without it, convolutions use Taper's kernels, and other work still goes to the libraries.
  bool vendor_convolutions = true;
  bool allow_tf32 = false;
  // Where one is set, it takes the place of `allow_tf32` for that kind of work.
  std::optional<bool> matmul_tf32 = {};
  std::optional<bool> convolution_tf32 = {};
  // Allows the vendor's Winograd and FFT convolutions, in which an outlier or a NaN spoils other results.
  bool allow_fast_convolutions = false;
  // Times the vendor's ways to convolve on meeting a shape, and at most that many of them. 0 is all.
  bool benchmark = false;
  int benchmark_limit = 10;
  // Takes the vendor's first choice, and times nothing, whatever `benchmark` says.
  bool immediate = false;
  Attention attention = Attention::automatic;
  // How often a plan runs before it is captured as a graph. With none, it never is.
  std::optional<int> graph_warmup = 3;
  // Without it, an operator that has no kernel is an error.
  bool allow_fallback = true;
  // Raises a kernel's error at the thread's next wait for the device, so that the call need not wait.
  bool defer_errors = false;
  // Compiles kernels with line tables, from the source files in the cache.
  bool debug = false;
  // Where compiled kernels are kept. If it is empty, they are not.
  std::string cache_directory = {};
  // What `taper compile` wrote, which is looked in first.
  std::string kernel_directory = {};
};
Settings get_settings();
void set_settings(const Settings& settings);

struct Statistics {
  int64_t kernels_compiled = 0, kernels_read = 0;  // From source, and from a file.
  int64_t launches = 0;                            // Of Taper's kernels, outside replays.
  int64_t graphs_captured = 0, graph_replays = 0;
  std::map<std::string, int64_t> fallbacks = {};  // How often each operator has run on the CPU.
};
// Since the process began.
Statistics get_statistics();

// An elementwise operator from the source of a scalar function, as in
//   template <typename T> T scaled(T x, T y, T alpha) { return x + alpha * y; }
// Of several functions it is the last. For several results it returns void, and takes a T& for each at its
// end.
class Jiterator {
 public:
  explicit Jiterator(const std::string& code, int outputs = 1);

  // The tensors broadcast, and are promoted to one type. The numbers are passed after them.
  TensorList operator()(const TensorList& tensors, const std::vector<Scalar>& numbers = {}) const;

 private:
  std::string name_, code_;
  int parameters_ = 0;
  int outputs_;  // That it takes by reference.
};

// Writes the kernels that the model runs on its sample inputs, or on these, each as source and as a binary
// for an architecture such as "sm_90" or "gfx942". It needs that vendor's run-time compiler, and no GPU.
// Returns the kernels' file names, without their endings.
std::vector<std::string> compile(const std::string& model, const std::string& architecture,
                                 const std::string& directory, const TensorList& inputs = {},
                                 LoadOptions options = {});

}  // namespace gpu
}  // namespace taper
