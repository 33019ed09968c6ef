// GPU streams, events, memory, settings and custom kernels. Link the CMake target taper::gpu to call them. A
// program that only moves tensors and programs to a GPU does not need this header.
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

// Returns the number of GPUs of this type, or 0 if there is no driver.
int device_count(Device::Type type);

// Chooses the GPU that a name without an index, such as "cuda", means on this thread. Each thread starts with
// the first GPU.
void set_device(Device device);

// What get_device_properties() reports.
struct DeviceProperties {
  // The product's name.
  std::string name;
  // The architecture, such as "sm_90" or "gfx942". It is empty for OpenCL.
  std::string architecture;
  // The size of the GPU's memory, in bytes.
  int64_t total_memory = 0;
  // The number of multiprocessors, or compute units.
  int multi_processor_count = 0;
};

// Describes a GPU.
DeviceProperties get_device_properties(Device device);

// Waits for the work on all of the GPU's streams.
void synchronize(Device device);

// Returns the bytes that live tensors take on the GPU.
int64_t memory_allocated(Device device);

// Returns the peak of memory_allocated().
int64_t max_memory_allocated(Device device);

// Returns the bytes of live tensors plus those of the freed blocks that are kept for reuse.
int64_t memory_reserved(Device device);

// Restarts the peak that max_memory_allocated() reports.
void reset_peak_memory_stats(Device device);

// Gives the freed blocks that are kept for reuse back to the driver.
void empty_cache(Device device);

class Event;

// A queue of GPU work that runs in order. Copies of a Stream refer to the same stream.
class Stream {
 public:
  // Makes a new stream on the GPU.
  explicit Stream(Device device);

  // Returns the stream's GPU.
  Device device() const;
  // Returns a number that no other live stream of the GPU has. The default stream's number is 0.
  int id() const;
  // Returns whether all work on the stream has finished.
  bool query() const;
  // Waits for all work on the stream.
  void synchronize() const;
  // Makes later work on this stream wait for the event. The caller does not wait.
  void wait_event(const Event& event) const;
  // Makes later work on this stream wait for the work that is now on another stream.
  void wait_stream(const Stream& stream) const;
  // Returns whether both refer to the same stream.
  bool operator==(const Stream&) const = default;

  // For Taper's own use.
  explicit Stream(std::shared_ptr<detail::gpu::Queue> queue) : queue_(std::move(queue)) {}
  std::shared_ptr<detail::gpu::Queue> queue_;
};

// Returns the GPU's default stream, on which each thread starts.
Stream default_stream(Device device);

// Returns the stream that the calling thread's operators use on the GPU.
Stream current_stream(Device device);

// Makes a stream the calling thread's current stream for its GPU.
void set_stream(const Stream& stream);

// Declares that `stream` uses a tensor that was made on another stream. The tensor's memory is then not
// reused while `stream` may still need it.
void record_stream(const Tensor& tensor, const Stream& stream);

// Makes a stream the current stream while the guard lives.
class StreamGuard {
 public:
  // Switches to `stream`.
  explicit StreamGuard(const Stream& stream) : before_(current_stream(stream.device())) {
    set_stream(stream);
  }
  // A guard cannot be copied.
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;
  ~StreamGuard() { set_stream(before_); }

 private:
  Stream before_;
};

// A point in a stream's work. An event that has not been recorded counts as reached.
class Event {
 public:
  // Places the event after the work that is now on the stream.
  void record(const Stream& stream);
  // Returns whether the stream has reached the event.
  bool query() const;
  // Waits until the stream has reached the event.
  void synchronize() const;
  // Waits for both events, and returns the milliseconds from this event to `end`.
  double elapsed_time(const Event& end) const;

  std::shared_ptr<detail::gpu::Marker> marker_;  // For Taper's own use.
};

// The implementations of scaled dot-product attention.
enum class Attention : uint8_t {
  automatic,  // Taper's flash kernel where it fits and there are over 4 queries. Otherwise `plain`.
  flash,      // Taper's flash kernel. A call that does not fit it is an error.
  vendor,     // The vendor's library. A call that does not fit it is an error.
  plain,      // Two matmuls and a softmax, which hold all the scores in memory.
};

// The GPU settings of the whole process.
struct Settings {
  // Uses the vendor's libraries for matmuls, convolutions and Cholesky factors, where they are installed.
  bool vendor_libraries = true;
  // If false, convolutions use Taper's kernels, and other work still goes to the vendor's libraries.
  bool vendor_convolutions = true;
  // Lets the vendor's libraries round float32 operands to 10 bits.
  bool allow_tf32 = false;
  // If set, overrides `allow_tf32` for matmuls.
  std::optional<bool> matmul_tf32 = {};
  // If set, overrides `allow_tf32` for convolutions.
  std::optional<bool> convolution_tf32 = {};
  // Allows the vendor's Winograd and FFT convolutions, in which an outlier or a NaN spoils other results.
  bool allow_fast_convolutions = false;
  // Times the vendor's convolution algorithms for each new shape, and keeps the fastest.
  bool benchmark = false;
  // The maximum number of algorithms that `benchmark` times. 0 means all.
  int benchmark_limit = 10;
  // Takes the vendor's first choice of algorithm and times nothing, whatever `benchmark` says.
  bool immediate = false;
  // Makes results repeat from run to run. Sums at colliding indices then run on the CPU, and convolutions use
  // Taper's kernels.
  bool deterministic = false;
  // The implementation of attention.
  Attention attention = Attention::automatic;
  // How many times a plan runs before it is captured as a GPU graph. With no value, plans are never captured.
  std::optional<int> graph_warmup = 3;
  // Runs an operator that has no GPU kernel on the CPU. If false, such an operator is an error.
  bool allow_fallback = true;
  // Reports a kernel's error when the thread next waits for the GPU, so that the call itself need not wait.
  bool defer_errors = false;
  // Compiles kernels with line tables, which refer to the source files in the cache.
  bool debug = false;
  // The folder in which compiled kernels are kept. If it is empty, none are kept.
  std::string cache_directory = {};
  // A folder that `taper compile` wrote. It is searched before the cache.
  std::string kernel_directory = {};
};

// Returns the present settings.
Settings get_settings();

// Replaces all settings. To change one, start from get_settings().
void set_settings(const Settings& settings);

// Counts of the process's GPU work.
struct Statistics {
  // The kernels that were compiled from source, and those that were read from a file.
  int64_t kernels_compiled = 0, kernels_read = 0;
  // The launches of Taper's kernels, outside graph replays.
  int64_t launches = 0;
  // The plans that were captured as graphs, and the replays of those graphs.
  int64_t graphs_captured = 0, graph_replays = 0;
  // For each operator that has no GPU kernel, how often it has run on the CPU.
  std::map<std::string, int64_t> fallbacks = {};
};

// Returns the counts since the process began.
Statistics get_statistics();

// An elementwise GPU operator, made from the source code of a scalar function.
//
//   template <typename T> T scaled(T x, T y, T alpha) { return x + alpha * y; }
class Jiterator {
 public:
  // If `code` has several functions, the last is the operator. A function with several outputs returns void,
  // and ends its parameters with a T& for each output.
  explicit Jiterator(const std::string& code, int outputs = 1);

  // Runs the operator. The tensors broadcast, and are promoted to one dtype. The function receives the
  // numbers after the tensors' elements.
  TensorList operator()(const TensorList& tensors, const std::vector<Scalar>& numbers = {}) const;

 private:
  std::string name_, code_;
  int parameters_ = 0;
  int outputs_;  // The number of outputs that the function takes by reference.
};

// Compiles a model's kernels ahead of time, for an architecture such as "sm_90" or "gfx942". It writes the
// source and the binary of each kernel that the model runs on `inputs`, or on its sample inputs if `inputs`
// is empty. It needs the vendor's run-time compiler, but no GPU. It returns the kernels' file names, without
// their extensions.
std::vector<std::string> compile(const std::string& model, const std::string& architecture,
                                 const std::string& directory, const TensorList& inputs = {},
                                 LoadOptions options = {});

}  // namespace gpu
}  // namespace taper
