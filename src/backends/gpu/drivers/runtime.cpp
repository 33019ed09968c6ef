#include "backends/gpu/drivers/runtime.h"

#include <cmath>

#include "backends/gpu/drivers/compilers.h"
#include "backends/gpu/drivers/vendors.h"

namespace taper::detail::gpu {
namespace {

// Before ROCm 5.6, a module's kernel runs at once during a capture, and is missing from the graph.
constexpr int kFirstHipWithGraphs = 50'600'000;

// A graph is captured on a private stream, in place of the one that the caller named. If another thread
// synchronized a stream during its capture, that would invalidate the capture, and HIP would never accept the
// stream again.
struct Capture {
  Handle user_stream = nullptr;
  Handle capture_stream = nullptr;
  Bytes workspace = {};
};
thread_local Capture current_capture;

void check_status(const RuntimeApi& api, int status, const char* call) {
  if (status == RuntimeApi::kSuccess) return;
  const char* text = nullptr;
  if (api.is_amd) {
    text = api.hip_error_text(status);
  } else {
    api.cuda_error_text(status, &text);
  }
  raise(status == RuntimeApi::kOutOfMemory ? Error::Kind::memory : Error::Kind::runtime,
        "{} failed with {}'s error {}{}{}",
        {call, api.either("CUDA", "HIP"), status, text ? ": " : "", text ? text : ""});
}

// Calls a function that does not need a current device. A failure is an Error.
template <class F, class... Arguments>
void call_runtime(const RuntimeApi& api, const F& function, Arguments... arguments) {
  check_status(api, function(arguments...), function.name);
}

// Returns a name such as "gfx90a", without target features such as :xnack-. Code that is compiled without
// them runs with any setting.
template <class Layout, class F>
std::string hip_architecture(const RuntimeApi& api, const F& function, int device) {
  std::array<Layout, 2> buffer{};  // Twice the size, in case a later release has added fields.
  call_runtime(api, function, buffer.data(), device);
  const std::string name = buffer[0].architecture.data();
  return name.substr(0, name.find(':'));
}

class RuntimePlatform final : public Platform {
 public:
  RuntimePlatform(bool is_amd, const Library& library) : api_{{is_amd, library}} {}

  int count() override {
    api_.library.require(api_.either("Install NVIDIA's driver", kInstallRocm));
    if (api_.is_amd) check_rocm_can_load();
    int devices = 0;
    with_error_context(format("{} finds no GPU", api_.either("CUDA", "HIP")), [&] {
      call_runtime(api_, api_.init, 0);
      call_runtime(api_, api_.device_count, &devices);
      check(devices > 0, "none is visible to this process");
    });
    return devices;
  }

  std::unique_ptr<Driver> open(int index) override { return std::make_unique<Runtime>(api_, index); }

 private:
  RuntimeApi api_;
};

}  // namespace

Platform& cuda_platform() {
  static auto& platform = *new RuntimePlatform(false, Library{"libcuda.so.1"});
  return platform;
}

Platform& hip_platform() {
  static auto& platform = *new RuntimePlatform(true, hip_runtime_library());
  return platform;
}

Runtime::Current::Current(const Runtime& runtime) : runtime_(runtime) {
  const RuntimeApi& api = runtime.api_;
  if (api.is_amd) {
    call_runtime(api, api.current_device, &previous_device_);
    if (previous_device_ != runtime.device_) call_runtime(api, api.set_device, runtime.device_);
  } else {
    call_runtime(api, api.push_context, runtime.context_);
  }
}

Runtime::Current::~Current() {
  if (runtime_.is_amd()) {
    if (previous_device_ != runtime_.device_) runtime_.api_.set_device(previous_device_);
  } else {
    Handle popped = nullptr;
    runtime_.api_.pop_context(&popped);
  }
}

template <class F, class... Arguments>
int Runtime::try_call(const F& function, Arguments... arguments) const {
  const Current current(*this);
  const int status = function(arguments...);
  // HIP remembers the last error, and one of ROCm's libraries would blame it on its own next launch.
  if (status != RuntimeApi::kSuccess && is_amd()) api_.clear_last_error();
  return status;
}

template <class F, class... Arguments>
bool Runtime::call_allowing(int allowed, const F& function, Arguments... arguments) const {
  const int status = try_call(function, arguments...);
  if (status != allowed) check_status(api_, status, function.name);
  return status != allowed;
}

template <class F, class... Arguments>
void Runtime::call(const F& function, Arguments... arguments) const {
  check_status(api_, try_call(function, arguments...), function.name);
}

Runtime::Runtime(const RuntimeApi& api, int index) : api_(api) {
  call_runtime(api, api.version, &version_);
  check(is_amd() || version() >= 12, "NVIDIA's driver runs CUDA {}, and Taper needs 12 or later", version());
  call_runtime(api, api.device, &device_, index);
  const auto attribute = [&](int name) {
    int value = 0;
    call_runtime(api, api.attribute, &value, name, device_);
    return value;
  };
  std::array<char, 256> name{};
  size_t memory = 0;
  call_runtime(api, api.device_name, name.data(), 255, device_);
  call_runtime(api, api.total_memory, &memory, device_);
  properties_.name = name.data();
  properties_.total_memory = static_cast<int64_t>(memory);
  properties_.multi_processor_count = attribute(api.multiprocessor_count);
  if (is_amd()) {
    properties_.architecture = api.properties6
                                   ? hip_architecture<RuntimeApi::Properties6>(api, api.properties6, device_)
                                   : hip_architecture<RuntimeApi::Properties5>(api, api.properties5, device_);
    properties_.compiler = format("HIP {}", version_);
  } else {
    // CUDA's runtime API uses the primary context, and so all of NVIDIA's libraries do.
    call_runtime(api, api.primary_context, &context_, device_);
    capability_ = attribute(RuntimeApi::kCapabilityMajor) * 10 + attribute(RuntimeApi::kCapabilityMinor);
    properties_.architecture = format("sm_{}", capability_);
    properties_.compiler = nvrtc_name(capability_, version());
  }
  if (!is_amd() || version() >= 6) vendor_ = open_vendor(*this);
}

Handle Runtime::launch_stream(Handle stream) const {
  return stream == current_capture.user_stream ? current_capture.capture_stream : stream;
}

Library Runtime::open_library(std::array<const char*, 2> cuda_files,
                              std::array<const char*, 2> rocm_files) const {
  if (is_amd()) return Library({rocm_files[version() >= 7 ? 1 : 0]}, api_.library.sibling_paths());
  std::vector<std::string> files{cuda_files[0]};
  // CUDA 13's libraries need a driver for CUDA 13, and have no code for GPUs before sm_75.
  const bool can_use_cuda13 = version() >= 13 && capability_ >= 75;
  if (can_use_cuda13 && files[0] != cuda_files[1]) files.insert(files.begin(), cuda_files[1]);
  return {files, cuda_search_paths()};
}

Bytes Runtime::workspace(Device device, int64_t bytes) {
  if (bytes == 0) return {};
  if (!current_capture.user_stream) return gpu_of(device).allocate(bytes);
  if (current_capture.workspace.size < bytes) current_capture.workspace = gpu_of(device).allocate(bytes);
  return current_capture.workspace;
}

std::byte* Runtime::allocate(int64_t bytes) {
  void* block = nullptr;
  if (!call_allowing(RuntimeApi::kOutOfMemory, api_.allocate, &block, bytes)) return nullptr;
  return static_cast<std::byte*>(block);
}

// cuMemFree and hipFree both wait for queued work.
void Runtime::release(std::byte* block) { call(api_.release, block); }

// Both copies synchronize, because an asynchronous copy returns early when the host's memory is pinned, as
// the host application's may be.
void Runtime::upload(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) {
  call(api_.upload, to, from, bytes, stream);
  synchronize(stream);
}

void Runtime::download(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) {
  call(api_.download, to, from, bytes, stream);
  synchronize(stream);
}

void Runtime::copy(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) {
  call(api_.copy, to, from, bytes, launch_stream(stream));
}

Handle Runtime::create_stream() {
  Handle stream = nullptr;
  call(api_.create_stream, &stream, RuntimeApi::kNonBlocking);
  return stream;
}

void Runtime::synchronize(Handle stream) { call(api_.synchronize, stream); }
bool Runtime::is_idle(Handle stream) {
  return call_allowing(RuntimeApi::kNotReady, api_.query_stream, stream);
}

Handle Runtime::record_event(Handle stream) {
  Handle event = nullptr;
  call(api_.create_event, &event, RuntimeApi::kTimedEvent);
  const int status = try_call(api_.record_event, event, stream);
  if (status != RuntimeApi::kSuccess) destroy_event(event);
  check_status(api_, status, api_.record_event.name);
  return event;
}

void Runtime::destroy_event(Handle event) noexcept {
  quietly([&] { call(api_.destroy_event, event); });
}

bool Runtime::is_reached(Handle event) {
  return call_allowing(RuntimeApi::kNotReady, api_.query_event, event);
}
void Runtime::wait_on_host(Handle event) { call(api_.wait_on_host, event); }
void Runtime::wait_in_stream(Handle stream, Handle event) { call(api_.wait_in_stream, stream, event, 0); }

int64_t Runtime::nanoseconds(Handle start, Handle end) {
  float milliseconds = 0;
  call(api_.elapsed_time, &milliseconds, start, end);
  return std::llround(milliseconds * 1e6);
}

int Runtime::load_function(Handle& function, const std::string& name, std::string binary) {
  // The binary is put in a list node, so that its address stays the same when binaries_ takes it over.
  std::list<std::string> image;
  image.push_back(std::move(binary));
  Handle module = nullptr;
  const int status = try_call(api_.load_module, &module, image.back().c_str());
  if (status != RuntimeApi::kSuccess) return status;
  if (is_amd()) {
    const std::lock_guard lock(mutex_);
    binaries_.splice(binaries_.end(), image);
  }
  return try_call(api_.get_function, &function, module, name.c_str());
}

Handle Runtime::build(const Source& source, std::string* binary) {
  std::string compiled = is_amd() ? compile_hip(source, properties_.architecture)
                                  : compile_for_cuda_device(source, capability_, version());
  if (binary) *binary = compiled;
  Handle function = nullptr;
  check_status(api_, load_function(function, source.name, std::move(compiled)),
               format("loading the kernel {}", source.name).c_str());
  return function;
}

Handle Runtime::load(const std::string& name, const std::string& binary) {
  // HIP does not reliably reject code for another architecture, so look for the target in the code object's
  // metadata.
  if (is_amd() && binary.find("amdhsa--" + properties_.architecture) == std::string::npos) return nullptr;
  Handle function = nullptr;
  return load_function(function, name, binary) == RuntimeApi::kSuccess ? function : nullptr;
}

// CUDA and HIP both copy a launch's arguments before they return, even during a capture.
void Runtime::launch(Handle stream, const Launch& launch) {
  std::vector<void*> arguments;
  arguments.reserve(launch.buffers.size() + 1);
  for (std::byte* const& buffer : launch.buffers) arguments.push_back(const_cast<std::byte**>(&buffer));
  arguments.push_back(const_cast<int64_t*>(launch.words.data()));
  // The numbers are the grid's three sizes, the block's three sizes, and the bytes of dynamic shared memory.
  call(api_.launch, launch.function, launch.blocks, 1, 1, kThreads, 1, 1, 0, launch_stream(stream),
       arguments.data(), nullptr);
}

// The capture is in relaxed mode, because the other modes forbid allocating device memory meanwhile.
void Runtime::begin_capture(Handle stream) {
  check(!is_amd() || version_ >= kFirstHipWithGraphs, "graphs need ROCm 5.6 or later");
  const std::lock_guard lock(mutex_);
  if (idle_capture_streams_.empty()) idle_capture_streams_.push_back(create_stream());
  call(api_.begin_capture, idle_capture_streams_.back(), RuntimeApi::kRelaxedCapture);
  current_capture = {stream, idle_capture_streams_.back()};
  idle_capture_streams_.pop_back();
}

Handle Runtime::end_capture(Handle /*stream*/) noexcept {
  Handle capture_stream = std::exchange(current_capture, {}).capture_stream;
  Handle graph = nullptr;
  Handle graph_exec = nullptr;
  quietly([&] {
    call(api_.end_capture, capture_stream, &graph);
    if (try_call(api_.instantiate, &graph_exec, graph, 0) != RuntimeApi::kSuccess) graph_exec = nullptr;
    call(api_.destroy_graph, graph);
    const std::lock_guard lock(mutex_);
    idle_capture_streams_.push_back(capture_stream);
  });
  return graph_exec;
}

void Runtime::launch_graph(Handle stream, Handle graph) { call(api_.launch_graph, graph, stream); }

void Runtime::destroy_graph(Handle graph) noexcept {
  quietly([&] { call(api_.destroy_graph_exec, graph); });
}

}  // namespace taper::detail::gpu
