#include "core/backend.h"

#include <algorithm>
#include <atomic>
#include <string>

#include "base/platform/shared_library.h"
#include "core/fake_devices.h"

namespace taper::detail {
namespace {

// One back end serves CUDA, HIP and OpenCL. It is null until libtaper_gpu has been opened.
constinit std::atomic<Backend*> gpu_backend{nullptr};
// The back ends of the fake CPU and of fake GPUs. They are null until a FakeTensorMode has been made.
constinit std::atomic<Backend*> fake_cpu_backend{nullptr};
constinit std::atomic<Backend*> fake_gpu_backend{nullptr};

// Looks for libtaper_gpu in the folder of this library.
[[gnu::cold]] Backend* open_gpu_library() {
  const auto library = platform::SharedLibrary::open(platform::path_beside_taper("taper_gpu"));
  auto* const entry = library.find_function<decltype(taper_gpu_backend)>("taper_gpu_backend");
  if (!entry) return nullptr;
  Backend* opened = entry(core_library_id());
  gpu_backend.store(opened, std::memory_order_release);
  return opened;
}

void add_tensors(CommonDevice& found, const Value& value) {
  for_tensors(value, [&](const Tensor& t) {
    if (!is_wrapped(t)) found.add(home_of(t));
  });
}

}  // namespace

const void* core_library_id() { return &gpu_backend; }

Backend* find_backend(Device::Type type) {
  if (type == Device::Type::cpu || type == Device::Type::meta) return &cpu_backend();
  Backend* backend = gpu_backend.load(std::memory_order_acquire);
  return backend ? backend : open_gpu_library();
}

void install_fake_backends(Backend& cpu, Backend& gpu) {
  fake_gpu_backend = &gpu;
  fake_cpu_backend = &cpu;
}

void fail_fake_values() { fail("this needs a tensor's values, and a fake tensor has none"); }

Backend& require_backend(Device device) {
  if (device.is_fake()) return *(device.is_gpu() ? fake_gpu_backend : fake_cpu_backend).load();
  Backend* backend = find_backend(device.type());
  if (!backend)
    fail("device '{}' is not available: this build lacks libtaper_gpu.so, which -DTAPER_GPU=ON builds",
         device);
  return *backend;
}

Backend& backend_for_call(std::span<const Value> arguments) {
  // Most processes never open a second back end, and they need not look at the arguments.
  if (!gpu_backend.load(std::memory_order_relaxed) && !fake_cpu_backend.load(std::memory_order_relaxed))
    return cpu_backend();
  CommonDevice found = CommonDevice::of_arguments(arguments);
  found.add(dispatch_state().device);
  return backend_of(found.device.value_or(Device()));
}

bool needs_backend_dispatch(const TensorList& tensors) {
  return std::ranges::any_of(tensors, [](const Tensor& t) { return needs_backend_dispatch(t); });
}

CommonDevice CommonDevice::of_tensors(std::span<const Value> values) {
  CommonDevice found;
  for (const Value& value : values) add_tensors(found, value);
  return found;
}

CommonDevice CommonDevice::of_arguments(std::span<const Value> values) {
  CommonDevice found;
  for (const Value& value : values) {
    if (value.is<Device>()) found.add(value.get<Device>());
    add_tensors(found, value);
  }
  return found;
}

void CommonDevice::add(Device other) {
  if (device && *device != other) is_mixed = true;
  const auto rank = [](Device d) { return (d.is_gpu() ? 2 : 0) + (d.is_fake() ? 1 : 0); };
  if (!device || rank(other) > rank(*device)) device = other;
}

}  // namespace taper::detail
