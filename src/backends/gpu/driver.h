// What CUDA, HIP and OpenCL each provide. Their libraries are opened at run time. Any thread may call any of
// this, and a failure is an Error that names the call.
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
  std::string compiler;  // With the name and the architecture, all that a binary depends on.
  bool has_float64 = true;
};

// A kernel's parameters are its buffers, and then one struct of its words. The first words are one for each
// buffer and are 0: a driver whose pointers cannot carry an offset puts it there.
struct Launch {
  Handle function;
  int64_t blocks;
  std::span<std::byte* const> buffers;
  std::span<const int64_t> words;
};

struct Source {
  std::string name, text;
  std::string debug_path;  // If it is not empty, the binary has line tables that name this file.
};

// For destructors, it drops any error. A device that has failed says so at its next use.
void quietly(FunctionRef<void()> work) noexcept;

class Vendor;

// One device.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual const Properties& properties() const = 0;

  // Null if there is no room.
  virtual std::byte* allocate(int64_t bytes) = 0;
  // Work that is still queued may use it.
  virtual void release(std::byte* block) = 0;
  // The first two are done with the CPU's memory when they return.
  virtual void upload(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) = 0;
  virtual void download(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) = 0;
  virtual void copy(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) = 0;

  // It lives as long as the process, and waits for no other.
  virtual Handle create_stream() = 0;
  virtual void synchronize(Handle stream) = 0;
  virtual bool is_idle(Handle stream) = 0;
  // A new event at the stream's present end.
  virtual Handle record_event(Handle stream) = 0;
  virtual void destroy_event(Handle event) noexcept = 0;
  virtual bool is_reached(Handle event) = 0;
  virtual void wait_on_host(Handle event) = 0;
  virtual void wait_in_stream(Handle stream, Handle event) = 0;
  // Between two that have been reached.
  virtual int64_t nanoseconds(Handle start, Handle end) = 0;

  // A function lives as long as the process. Unless `binary` is null, it gets what load() takes.
  virtual Handle build(const Source& source, std::string* binary) = 0;
  // Null if the binary is for another device.
  virtual Handle load(const std::string& name, const std::string& binary) = 0;
  virtual void launch(Handle stream, const Launch& launch) = 0;

  // Between these two, the stream's launches and copies on the device are recorded and do not run. The second
  // gives null if they could not be.
  virtual void begin_capture(Handle stream) = 0;
  virtual Handle end_capture(Handle stream) noexcept = 0;
  virtual void launch_graph(Handle stream, Handle graph) = 0;
  // Its last launch has finished.
  virtual void destroy_graph(Handle graph) noexcept = 0;

  // Null where it has no libraries.
  virtual Vendor* vendor() { return nullptr; }
};

// One kind of device.
class Platform {
 public:
  // At least 1, or else an error that says what is missing.
  virtual int count() = 0;
  virtual std::unique_ptr<Driver> open(int index) = 0;

 protected:
  ~Platform() = default;
};

Platform& cuda_platform();
Platform& hip_platform();
Platform& opencl_platform();

// With NVRTC or hipRTC, which need no driver. They refuse an architecture that they do not know.
std::string compile_cuda(const Source& source, const std::string& architecture);
std::string compile_hip(const Source& source, const std::string& architecture);

}  // namespace taper::detail::gpu
