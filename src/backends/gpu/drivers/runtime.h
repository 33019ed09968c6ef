// The driver for a CUDA or HIP device, as the vendors' other libraries need it.
#pragma once

#include <list>

#include "backends/gpu/drivers/runtime_api.h"
#include "base/file.h"
#include "base/mutex.h"

namespace taper::detail::gpu {

class Runtime final : public Driver {
 public:
  // Makes the device this thread's while it lives. The host program may be using another, and gets that back.
  class Current {
   public:
    explicit Current(const Runtime& runtime);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    const Runtime& runtime_;
    int before_ = 0;
  };

  Runtime(const RuntimeApi& api, int index);

  bool is_amd() const { return api_.is_amd; }
  // The major version of CUDA that the driver runs, or that of ROCm.
  int version() const { return version_ / api_.either(1000, 10'000'000); }
  // Such as 90. For AMD it is 0.
  int capability() const { return capability_; }
  // The stream that work for this one goes to, which differs during a capture.
  Handle actual(Handle stream) const;
  // One of the vendor's libraries, by its file in CUDA 12 and 13, or in ROCm 6 and 7.
  Library open(std::array<const char*, 2> cuda_files, std::array<const char*, 2> rocm_files) const;
  // Whether it has not brought the HIP runtime of another release with it, which would not know these
  // streams.
  bool shares_runtime(const Library& library) const {
    return !is_amd() || library.find(api_.start.name) == api_.library.find(api_.start.name);
  }
  // Memory for one call of such a library. A graph's calls run one after another, so they share theirs.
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
  // On this device. It gives the status.
  template <class F, class... Arguments>
  int attempt(const F& function, Arguments... arguments) const;
  template <class F, class... Arguments>
  void call(const F& function, Arguments... arguments) const;
  // False if it gives the status `other`.
  template <class F, class... Arguments>
  bool call_unless(int other, const F& function, Arguments... arguments) const;
  int load_into(Handle& function, const std::string& name, std::string binary);

  const RuntimeApi& api_;
  int device_ = 0, version_ = 0, capability_ = 0;
  Handle context_ = nullptr;
  Properties properties_;
  std::shared_ptr<Vendor> vendor_;
  Mutex mutex_;
  std::list<std::string> binaries_;  // HIP keeps pointers into those that it has loaded.
  std::vector<Handle> spare_recorders_;
};

}  // namespace taper::detail::gpu
