// The Driver for a CUDA or HIP device. It also gives the wrappers of cuBLAS, cuDNN and NCCL, and of their AMD
// counterparts, what they need of the device.
#pragma once

#include <list>

#include "backends/gpu/drivers/runtime_api.h"
#include "base/file.h"
#include "base/mutex.h"

namespace taper::detail::gpu {

class Runtime final : public Driver {
 public:
  // Makes the device current on this thread. The destructor restores the device that was current before,
  // which the host application may be using.
  class Current {
   public:
    explicit Current(const Runtime& runtime);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    const Runtime& runtime_;
    int previous_device_ = 0;  // Only for HIP. CUDA keeps a stack of contexts.
  };

  Runtime(const RuntimeApi& api, int index);

  bool is_amd() const { return api_.is_amd; }
  // The major version of CUDA that the driver supports, or the major version of ROCm.
  int version() const { return version_ / api_.either(1000, 10'000'000); }
  // The compute capability, such as 90, or 0 for an AMD device.
  int capability() const { return capability_; }
  // Returns the stream on which to queue work for `stream`. That is `stream` itself, unless this thread is
  // capturing it into a graph.
  Handle launch_stream(Handle stream) const;
  // Opens the release of a vendor library that suits this device. The arrays have its file names in CUDA 12
  // and 13, and in ROCm 6 and 7.
  Library open_library(std::array<const char*, 2> cuda_files, std::array<const char*, 2> rocm_files) const;
  // False if a ROCm library is linked to the HIP runtime of another release, in which this device's streams
  // would be invalid.
  bool shares_runtime(const Library& library) const {
    return !is_amd() || library.find(api_.init.name) == api_.library.find(api_.init.name);
  }
  // Returns scratch memory for one call of a vendor library. The calls in a captured graph run in sequence,
  // so they share one workspace.
  Bytes workspace(Device device, int64_t bytes);

  const Properties& properties() const override { return properties_; }
  std::byte* allocate(int64_t bytes) override;
  void release(std::byte* block) override;
  void upload(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) override;
  void download(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) override;
  void copy(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) override;
  Handle create_stream() override;
  void synchronize(Handle stream) override;
  bool is_idle(Handle stream) override;
  Handle record_event(Handle stream) override;
  void destroy_event(Handle event) noexcept override;
  bool is_reached(Handle event) override;
  void wait_on_host(Handle event) override;
  void wait_in_stream(Handle stream, Handle event) override;
  int64_t nanoseconds(Handle start, Handle end) override;
  Handle build(const Source& source, std::string* binary) override;
  Handle load(const std::string& name, const std::string& binary) override;
  void launch(Handle stream, const Launch& launch) override;
  void begin_capture(Handle stream) override;
  Handle end_capture(Handle stream) noexcept override;
  void launch_graph(Handle stream, Handle graph) override;
  void destroy_graph(Handle graph) noexcept override;
  Vendor* vendor() override { return vendor_.get(); }

 private:
  // Calls a function with this device current, and returns its status.
  template <class F, class... Arguments>
  int try_call(const F& function, Arguments... arguments) const;
  // Like try_call(), but a failure is an Error.
  template <class F, class... Arguments>
  void call(const F& function, Arguments... arguments) const;
  // Like call(), but the status `allowed` is no Error. Returns whether the call succeeded.
  template <class F, class... Arguments>
  bool call_allowing(int allowed, const F& function, Arguments... arguments) const;
  // Loads a binary as a module, sets `function` to its kernel of that name, and returns the status.
  int load_function(Handle& function, const std::string& name, std::string binary);

  const RuntimeApi& api_;
  int device_ = 0;
  int version_ = 0;  // As cuDriverGetVersion or hipRuntimeGetVersion encodes it.
  int capability_ = 0;
  Handle context_ = nullptr;  // Only for CUDA.
  Properties properties_;
  std::shared_ptr<Vendor> vendor_;
  Mutex mutex_;                      // Guards the members below.
  std::list<std::string> binaries_;  // HIP keeps pointers into the binaries that it has loaded.
  std::vector<Handle> idle_capture_streams_;
};

}  // namespace taper::detail::gpu
