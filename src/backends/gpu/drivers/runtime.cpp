// The drivers for CUDA and HIP.
#include "backends/gpu/drivers/runtime.h"

#include <cmath>

#include "backends/gpu/drivers/compilers.h"
#include "backends/gpu/drivers/vendors.h"

namespace taper::detail::gpu {
namespace {

// Early in ROCm 5 a module's kernel would run during a capture, and be missing from the graph.
constexpr int kFirstHipWithGraphs = 50'600'000;

// A graph is recorded on a stream that nobody else knows. Another thread's wait for the one that was named
// would end the capture, and HIP then refuses that stream for good.
struct Capture {
  Handle named = nullptr, recorder = nullptr;
  Bytes workspace = {};
};
thread_local Capture open_capture;

void check_status(const RuntimeApi& api, int status, const char* call) {
  if (status == RuntimeApi::kSuccess) return;
  const char* text = nullptr;
  api.is_amd ? void(text = api.hip_error_text(status)) : void(api.cuda_error_text(status, &text));
  raise(status == RuntimeApi::kNoMemory ? Error::Kind::memory : Error::Kind::runtime,
        "{} failed with {}'s error {}{}{}",
        {call, api.either("CUDA", "HIP"), status, text ? ": " : "", text ? text : ""});
}

// For what needs no current device.
template <class F, class... Arguments>
void call_runtime(const RuntimeApi& api, const F& function, Arguments... arguments) {
  check_status(api, function(arguments...), function.name);
}

// Without features such as :xnack-. Code that names none runs with any.
template <class Layout, class F>
std::string hip_architecture(const RuntimeApi& api, const F& function, int device) {
  std::array<Layout, 2> room{};  // A release may have added fields.
  call_runtime(api, function, room.data(), device);
  const std::string name = room[0].architecture.data();
  return name.substr(0, name.find(':'));
}

class RuntimePlatform final : public Platform {
 public:
  RuntimePlatform(bool is_amd, const Library& library) : api_{{is_amd, library}} {}

  int count() override {
    api_.library.require(api_.either("Install NVIDIA's driver", kInstallRocm));
    if (api_.is_amd) check_room_for_rocm();
    int found = 0;
    about(format("{} finds no GPU", api_.either("CUDA", "HIP")), [&] {
      call_runtime(api_, api_.start, 0);
      call_runtime(api_, api_.device_count, &found);
      check(found > 0, "none is visible to this process");
    });
    return found;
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
  api.is_amd ? call_runtime(api, api.current_device, &before_)
             : call_runtime(api, api.push_context, runtime.context_);
  if (api.is_amd && before_ != runtime.device_) call_runtime(api, api.set_device, runtime.device_);
}

Runtime::Current::~Current() {
  Handle popped = nullptr;
  if (!runtime_.is_amd()) runtime_.api_.pop_context(&popped);
  if (runtime_.is_amd() && before_ != runtime_.device_) runtime_.api_.set_device(before_);
}

template <class F, class... Arguments>
int Runtime::attempt(const F& function, Arguments... arguments) const {
  const Current current(*this);
  const int status = function(arguments...);
  // Or one of ROCm's libraries would take it for that of its own next launch.
  if (status != RuntimeApi::kSuccess && is_amd()) api_.forget_error();
  return status;
}

template <class F, class... Arguments>
bool Runtime::call_unless(int other, const F& function, Arguments... arguments) const {
  const int status = attempt(function, arguments...);
  if (status != other) check_status(api_, status, function.name);
  return status != other;
}

template <class F, class... Arguments>
void Runtime::call(const F& function, Arguments... arguments) const {
  check_status(api_, attempt(function, arguments...), function.name);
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
  properties_.multi_processor_count = attribute(api.processors);
  if (is_amd()) {
    properties_.architecture = api.properties6
                                   ? hip_architecture<RuntimeApi::Properties6>(api, api.properties6, device_)
                                   : hip_architecture<RuntimeApi::Properties5>(api, api.properties5, device_);
    properties_.compiler = format("HIP {}", version_);
  } else {
    // The one that CUDA's runtime uses, and so all of NVIDIA's libraries.
    call_runtime(api, api.primary_context, &context_, device_);
    capability_ = attribute(RuntimeApi::kMajor) * 10 + attribute(RuntimeApi::kMinor);
    properties_.architecture = format("sm_{}", capability_);
    properties_.compiler = nvrtc_name(capability_, version());
  }
  if (!is_amd() || version() >= 6) vendor_ = open_vendor(*this);
}

Handle Runtime::actual(Handle stream) const {
  return stream == open_capture.named ? open_capture.recorder : stream;
}

// CUDA 13's need its driver, and have no code for the GPUs before sm_75.
Library Runtime::open(std::array<const char*, 2> cuda_files, std::array<const char*, 2> rocm_files) const {
  if (is_amd()) return Library({rocm_files[version() >= 7 ? 1 : 0]}, api_.library.beside());
  std::vector<std::string> files{cuda_files[0]};
  if (version() >= 13 && capability_ >= 75 && files[0] != cuda_files[1])
    files.insert(files.begin(), cuda_files[1]);
  return {files, cuda_places()};
}

Bytes Runtime::workspace(Device device, int64_t bytes) {
  if (bytes == 0) return {};
  if (!open_capture.named) return gpu_of(device).allocate(bytes);
  if (open_capture.workspace.size < bytes) open_capture.workspace = gpu_of(device).allocate(bytes);
  return open_capture.workspace;
}

std::byte* Runtime::allocate(int64_t bytes) {
  void* block = nullptr;
  return call_unless(RuntimeApi::kNoMemory, api_.allocate, &block, bytes) ? static_cast<std::byte*>(block)
                                                                          : nullptr;
}

// Both wait for the work that is queued.
void Runtime::release(std::byte* block) { call(api_.release, block); }

// A copy returns early if the CPU's memory is pinned, which that of a host program may be.
void Runtime::upload(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) {
  call(api_.upload, to, from, bytes, stream);
  synchronize(stream);
}

void Runtime::download(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) {
  call(api_.download, to, from, bytes, stream);
  synchronize(stream);
}

void Runtime::copy(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) {
  call(api_.copy, to, from, bytes, actual(stream));
}

Handle Runtime::create_stream() {
  Handle stream = nullptr;
  call(api_.create_stream, &stream, RuntimeApi::kNonBlocking);
  return stream;
}

void Runtime::synchronize(Handle stream) { call(api_.synchronize, stream); }
bool Runtime::is_idle(Handle stream) { return call_unless(RuntimeApi::kNotReady, api_.query_stream, stream); }

Handle Runtime::record_event(Handle stream) {
  Handle event = nullptr;
  call(api_.create_event, &event, RuntimeApi::kTimedEvent);
  const int status = attempt(api_.record_event, event, stream);
  if (status != RuntimeApi::kSuccess) destroy_event(event);
  check_status(api_, status, api_.record_event.name);
  return event;
}

void Runtime::destroy_event(Handle event) noexcept {
  quietly([&] { call(api_.destroy_event, event); });
}

bool Runtime::is_reached(Handle event) { return call_unless(RuntimeApi::kNotReady, api_.query_event, event); }
void Runtime::wait_on_host(Handle event) { call(api_.wait_on_host, event); }
void Runtime::wait_in_stream(Handle stream, Handle event) { call(api_.wait_in_stream, stream, event, 0); }

int64_t Runtime::nanoseconds(Handle start, Handle end) {
  float milliseconds = 0;
  call(api_.milliseconds, &milliseconds, start, end);
  return std::llround(milliseconds * 1e6);
}

int Runtime::load_into(Handle& function, const std::string& name, std::string binary) {
  std::list<std::string> image;
  Handle module = nullptr;
  const int status = attempt(api_.load_module, &module, image.emplace_back(std::move(binary)).c_str());
  if (status != RuntimeApi::kSuccess) return status;
  if (is_amd()) (std::lock_guard(mutex_), binaries_.splice(binaries_.end(), image));
  return attempt(api_.function, &function, module, name.c_str());
}

Handle Runtime::build(const Source& source, std::string* binary) {
  std::string made = is_amd() ? compile_hip(source, properties_.architecture)
                              : compile_for_cuda_device(source, capability_, version());
  if (binary) *binary = made;
  Handle function = nullptr;
  check_status(api_, load_into(function, source.name, std::move(made)),
               format("loading the kernel {}", source.name).c_str());
  return function;
}

Handle Runtime::load(const std::string& name, const std::string& binary) {
  // A code object's metadata names its target. HIP is not trusted to refuse another's.
  if (is_amd() && binary.find("amdhsa--" + properties_.architecture) == std::string::npos) return nullptr;
  Handle function = nullptr;
  return load_into(function, name, binary) == RuntimeApi::kSuccess ? function : nullptr;
}

// Both copy the arguments before they return, during a capture too.
void Runtime::launch(Handle stream, const Launch& launch) {
  std::vector<void*> arguments;
  arguments.reserve(launch.buffers.size() + 1);
  for (std::byte* const& buffer : launch.buffers) arguments.push_back(const_cast<std::byte**>(&buffer));
  arguments.push_back(const_cast<int64_t*>(launch.words.data()));
  call(api_.launch, launch.function, launch.blocks, 1, 1, kThreads, 1, 1, 0, actual(stream), arguments.data(),
       nullptr);
}

// In any other mode the allocator could not take new memory meanwhile.
void Runtime::begin_capture(Handle stream) {
  check(!is_amd() || version_ >= kFirstHipWithGraphs, "graphs need ROCm 5.6 or later");
  const std::lock_guard lock(mutex_);
  if (spare_recorders_.empty()) spare_recorders_.push_back(create_stream());
  call(api_.begin_capture, spare_recorders_.back(), RuntimeApi::kRelaxed);
  open_capture = {stream, spare_recorders_.back()};
  spare_recorders_.pop_back();
}

Handle Runtime::end_capture(Handle /*stream*/) noexcept {
  Handle recorder = std::exchange(open_capture, {}).recorder;
  Handle graph = nullptr;
  Handle instance = nullptr;
  quietly([&] {
    call(api_.end_capture, recorder, &graph);
    if (attempt(api_.instantiate, &instance, graph, 0) != RuntimeApi::kSuccess) instance = nullptr;
    call(api_.destroy_graph, graph);
    const std::lock_guard lock(mutex_);
    spare_recorders_.push_back(recorder);
  });
  return instance;
}

void Runtime::launch_graph(Handle stream, Handle graph) { call(api_.launch_graph, graph, stream); }

void Runtime::destroy_graph(Handle graph) noexcept {
  quietly([&] { call(api_.destroy_instance, graph); });
}

}  // namespace taper::detail::gpu
