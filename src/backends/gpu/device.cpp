#include "backends/gpu/device.h"

#include <cstdlib>

#include "backends/gpu/codegen/kernel_files.h"
#include "backends/gpu/faults.h"
#include "base/cancel.h"
#include "base/platform/process.h"

namespace taper::detail::gpu {
namespace {

constexpr size_t kMaxTables = 256;

// The arrays of this length are indexed by Device::Type.
constexpr size_t kDeviceTypes = 5;

using Slots = std::array<std::atomic<Gpu*>, Device::kMax_>;
constinit std::array<Slots, kDeviceTypes> open_gpus{};
// How many stand-ins each type has. They take the highest indices.
constinit std::array<int, kDeviceTypes> stand_ins{};
constinit Mutex opening_mutex;
constinit Mutex settings_mutex;
constinit std::atomic<bool> is_forked{false};

std::atomic<Gpu*>& slot_of(Device device) {
  return open_gpus[static_cast<size_t>(device.type())][device.index()];
}

// A thread's current queue on each device that it has used.
struct CurrentQueues {
  // Waits for the queued work. Otherwise a driver's threads could still be running it when the process exits
  // and unloads the driver.
  ~CurrentQueues() {
    if (is_forked) return;
    for (const auto& [gpu, queue] : all) quietly([&] { gpu->driver().synchronize(queue->stream); });
  }

  std::map<Gpu*, std::shared_ptr<Queue>> all;
};

constinit thread_local std::array<int, kDeviceTypes> current_indices{};

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? std::optional(value) : std::nullopt;
}

// An empty result means that there is no cache.
std::string default_cache_directory() {
  const std::string caches = environment_variable("XDG_CACHE_HOME").value_or("");
  if (!caches.empty()) return caches + "/taper/kernels";
  const std::string home = environment_variable("HOME").value_or("");
  return home.empty() ? "" : home + "/.cache/taper/kernels";
}

Settings settings_from_environment() {
  Settings read;
  read.cache_directory = environment_variable("TAPER_KERNEL_CACHE").value_or(default_cache_directory());
  read.kernel_directory = environment_variable("TAPER_KERNELS").value_or("");
  read.debug = environment_variable("TAPER_KERNEL_DEBUG").value_or("0") == "1";
  return read;
}

std::shared_ptr<const Settings>& current_settings() {
  static auto& kept =
      *new std::shared_ptr<const Settings>(std::make_shared<Settings>(settings_from_environment()));
  return kept;
}

void check_not_forked() {
  check(!is_forked, "a GPU cannot be used in the child of a fork(). Start the process anew, as 'spawn' does");
}

}  // namespace

constinit Counters counters{};

CaptureState*& capture_state() {
  static constinit thread_local CaptureState* current = nullptr;
  return current;
}

std::shared_ptr<const Settings> settings() {
  const std::lock_guard lock(settings_mutex);
  return current_settings();
}

void quietly(FunctionRef<void()> work) noexcept {
  const Uninterrupted whole;
  try {
    work();
  } catch (const std::exception&) {
    return;
  }
}

void note_host_work() {
  if (!capture_state()) return;
  capture_state()->needs_host = true;
  check(!capture_state()->capturing, "a graph cannot hold work on the CPU");
}

Marker::Marker(const Queue& queue) : gpu(queue.gpu), event(gpu.driver().record_event(queue.stream)) {}
Marker::~Marker() {
  if (!is_forked) gpu.driver().destroy_event(event);
}

Gpu::Gpu(Device device, std::unique_ptr<Driver> driver)
    : device_(device), driver_(std::move(driver)), allocator_(device, *driver_), default_(new_queue()) {}

std::shared_ptr<Queue> Gpu::new_queue() {
  const std::lock_guard lock(mutex_);
  idle_.reserve(streams_.size() + 1);  // So that the deleter below cannot fail.
  if (idle_.empty()) {
    streams_.push_back(driver_->create_stream());
    idle_.push_back(static_cast<int>(streams_.size()) - 1);
  }
  const int id = idle_.back();
  idle_.pop_back();
  return {new Queue{*this, streams_[id], id}, [this](const Queue* queue) {
            const Uninterrupted whole;
            if (!is_forked) {
              const std::lock_guard lock(mutex_);
              idle_.push_back(queue->id);
            }
            delete queue;
          }};
}

std::shared_ptr<Queue>& Gpu::current_queue() {
  // A thread's objects are destroyed in reverse order, and ~CurrentQueues() calls the driver. Recording an
  // event makes the driver create its own state for this thread first, so that this state is still there by
  // then.
  static constinit thread_local bool has_called_driver = false;
  if (!has_called_driver) {
    const Marker first_call(*default_);
    has_called_driver = true;
  }
  thread_local CurrentQueues queues;
  return queues.all.try_emplace(this, default_).first->second;
}

Handle Gpu::stream() { return is_capturing() ? capture_state()->capturing : current_queue()->stream; }

void Gpu::synchronize_all() {
  std::unique_lock lock(mutex_);
  const std::vector<Handle> streams = streams_;
  lock.unlock();
  for (Handle stream : streams) driver_->synchronize(stream);
}

Bytes Gpu::allocate(int64_t bytes) {
  Bytes block = allocator_.allocate(bytes, current_queue()->stream);
  if (is_capturing()) capture_state()->held.push_back(block.owner);
  return block;
}

Tensor Gpu::table(const std::vector<int64_t>& words) {
  const std::pair key(current_queue()->stream, words);
  const std::lock_guard lock(mutex_);
  auto found = tables_.find(key);
  if (found == tables_.end()) {
    const Tensor made = detail::allocate({{std::ssize(words)}, DType::int64}, device_);
    driver_->upload(key.first, address(made), reinterpret_cast<const std::byte*>(words.data()), nbytes(made));
    if (tables_.size() == kMaxTables) tables_.clear();
    found = tables_.emplace(key, made).first;
  }
  if (is_capturing()) capture_state()->held.push_back(found->second.impl_().storage);
  return found->second;
}

Handle Gpu::function(const std::string& name, const std::string& source) {
  const std::shared_ptr<const Settings> now = settings();
  auto& functions = functions_[now->debug ? 1 : 0];
  const auto known = [&]() -> Handle {
    const std::lock_guard lock(mutex_);
    const auto found = functions.find(source);
    return found == functions.end() ? nullptr : found->second;
  };
  if (Handle found = known()) return found;
  const std::lock_guard one_at_a_time(compiling_);
  if (Handle found = known()) return found;
  Handle made = load_or_compile(*driver_, device_.type(), name, source, *now);
  const std::lock_guard lock(mutex_);
  functions[source] = made;
  return made;
}

Platform& platform_of(Device::Type type) {
  check(type >= Device::Type::cuda, "expected a kind of GPU, not '{}'", Device::named_(type, 0));
  check_not_forked();
  static const bool kHandlerIsSet = platform::add_fork_handlers({.in_child = [] { is_forked = true; }});
  check(kHandlerIsSet, "out of memory");
  if (type == Device::Type::cuda) return cuda_platform();
  return type == Device::Type::hip ? hip_platform() : opencl_platform();
}

int open_device(Device::Type type, int index) {
  check_not_forked();
  const bool has_index = index >= 0;
  if (!has_index) index = current_indices[static_cast<size_t>(type)];
  const Device device = Device::named_(type, std::min(index, Device::kMax_ - 1));
  if (device.index() == index && slot_of(device)) return index;
  const std::string name = to_string(device);
  const std::string kind = name.substr(0, name.find(':'));
  with_error_context(
      format("device '{}' is not available", has_index ? format("{}:{}", kind, index) : kind), [&] {
        const std::lock_guard lock(opening_mutex);
        const int count =
            std::min(platform_of(type).count(), Device::kMax_ - stand_ins[static_cast<size_t>(type)]);
        check(index < count, "there {} only {}", count == 1 ? "is" : "are", count);
        if (!slot_of(device)) slot_of(device) = new Gpu(device, platform_of(type).open(index));
      });
  return index;
}

void set_current_device(Device device) {
  current_indices[static_cast<size_t>(gpu_of(device).device().type())] = device.index();
}

Gpu& gpu_of(Device device) {
  check_not_forked();
  check(device.is_gpu(), "expected a GPU, not '{}'", device);
  check(!device.is_fake(), "'{}' is a fake device, which has no driver", device);
  return *slot_of(device);
}

Device add_stand_in(Device::Type type, std::unique_ptr<Driver> driver) {
  backend_of(Device::named_(type, 0));  // The core may not have opened this library yet.
  const std::lock_guard lock(opening_mutex);
  int& count = stand_ins[static_cast<size_t>(type)];
  ++count;
  const Device device = Device::named_(type, Device::kMax_ - count);
  check(!slot_of(device), "there are too many devices");
  slot_of(device) = new Gpu(device, std::move(driver));
  return device;
}

void transfer(std::byte* to, Device to_device, const std::byte* from, Device from_device, int64_t bytes) {
  Gpu& gpu = gpu_of(from_device.is_gpu() ? from_device : to_device);
  if (to_device == from_device) return gpu.driver().copy(gpu.stream(), to, from, bytes);
  note_host_work();
  if (!from_device.is_gpu()) return gpu.driver().upload(gpu.stream(), to, from, bytes);
  // A copy from one GPU to another goes through the host.
  const Buffer staging(to_device.is_gpu() ? bytes : 0);
  gpu.driver().download(gpu.stream(), to_device.is_gpu() ? staging.data() : to, from, bytes);
  raise_faults();  // The host must not use the result of a kernel that failed.
  if (to_device.is_gpu()) transfer(to, to_device, staging.data(), Device(), bytes);
}

}  // namespace taper::detail::gpu

namespace taper::gpu {

Settings get_settings() { return *detail::gpu::settings(); }

void set_settings(const Settings& settings) {
  detail::check(settings.benchmark_limit >= 0, "benchmark_limit is negative: {}", settings.benchmark_limit);
  detail::check(settings.graph_warmup.value_or(1) >= 1,
                "a plan must run at least once before it is captured");
  const std::lock_guard lock(detail::gpu::settings_mutex);
  detail::gpu::current_settings() = std::make_shared<Settings>(settings);
}

}  // namespace taper::gpu
