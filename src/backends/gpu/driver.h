// The interface that the drivers for CUDA, HIP and OpenCL implement. They open the vendors' libraries at run
// time. Any thread may call any function, and a failure is an Error that names the vendor's call.
#pragma once

#include <taper/gpu.h>

#include <span>

#include "base/check.h"
#include "base/function_ref.h"

namespace taper::detail::gpu {

// The driver's own stream, event, function or graph.
using Handle = void*;

// Every kernel runs in blocks of this many threads.
inline constexpr int64_t kThreads = 256;

struct Properties : taper::gpu::DeviceProperties {
  // The compiler and its version. A cached binary depends only on this, the device's name and its
  // architecture.
  std::string compiler;
  bool has_float64 = true;
};

// A kernel's parameters are its buffers, followed by one struct of 64-bit words. The first words are an
// offset for each buffer. They are given as 0, and a driver whose pointers cannot carry an offset fills them
// in.
struct Launch {
  Handle function;
  int64_t blocks;
  std::span<std::byte* const> buffers;
  std::span<const int64_t> words;
};

struct Source {
  std::string name;  // Of the kernel's function.
  std::string text;
  std::string debug_path;  // If it is not empty, the binary has line tables that name this file.
};

// Runs `work` and drops any error, for use in destructors. A device that has failed reports that at its next
// use.
void quietly(FunctionRef<void()> work) noexcept;

class Vendor;

// One device.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual const Properties& properties() const = 0;

  // Returns null if the device is out of memory.
  virtual std::byte* allocate(int64_t bytes) = 0;
  // Work that is still queued may be using the block, so the driver must not free it before that has
  // finished.
  virtual void release(std::byte* block) = 0;
  // upload() and download() have finished with the host's memory when they return.
  virtual void upload(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) = 0;
  virtual void download(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) = 0;
  virtual void copy(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) = 0;

  // The stream lives as long as the process, and never waits implicitly for another stream.
  virtual Handle create_stream() = 0;
  virtual void synchronize(Handle stream) = 0;
  virtual bool is_idle(Handle stream) = 0;
  // Records a new event after the work that is now queued on the stream.
  virtual Handle record_event(Handle stream) = 0;
  virtual void destroy_event(Handle event) noexcept = 0;
  virtual bool is_reached(Handle event) = 0;
  virtual void wait_on_host(Handle event) = 0;
  virtual void wait_in_stream(Handle stream, Handle event) = 0;
  // The time between two events that have both been reached.
  virtual int64_t nanoseconds(Handle start, Handle end) = 0;

  // Compiles a kernel, which lives as long as the process. Unless `binary` is null, it receives the compiled
  // code, for a later load().
  virtual Handle build(const Source& source, std::string* binary) = 0;
  // Returns null if the binary is for another device.
  virtual Handle load(const std::string& name, const std::string& binary) = 0;
  virtual void launch(Handle stream, const Launch& launch) = 0;

  // Between these two calls, the stream's launches and device-to-device copies are recorded and do not run.
  // end_capture() returns the graph, or null if they could not be recorded.
  virtual void begin_capture(Handle stream) = 0;
  virtual Handle end_capture(Handle stream) noexcept = 0;
  virtual void launch_graph(Handle stream, Handle graph) = 0;
  // The graph's last launch must have finished.
  virtual void destroy_graph(Handle graph) noexcept = 0;

  // The vendor's BLAS and DNN libraries, or null if this kind of device has none.
  virtual Vendor* vendor() { return nullptr; }
};

// One kind of device.
class Platform {
 public:
  // The number of devices. If there are none, it raises an Error that says what is missing.
  virtual int count() = 0;
  virtual std::unique_ptr<Driver> open(int index) = 0;

 protected:
  ~Platform() = default;
};

Platform& cuda_platform();
Platform& hip_platform();
Platform& opencl_platform();

// These compile with NVRTC and hipRTC, which need no device. An unknown architecture is an Error.
std::string compile_cuda(const Source& source, const std::string& architecture);
std::string compile_hip(const Source& source, const std::string& architecture);

}  // namespace taper::detail::gpu
