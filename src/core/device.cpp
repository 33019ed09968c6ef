#include "core/device.h"

#include <dlfcn.h>
#include <taper/ops.h>

#include <charconv>

#include "base/shared_library.h"

namespace taper {
namespace detail {
namespace {

constexpr std::array<std::string_view, 5> kDeviceNames = {"cpu", "meta", "cuda", "hip", "opencl"};

Accelerator& open_accelerator(std::string_view device) {
  if (Accelerator* open = accelerator()) return *open;
  Dl_info own{};
  const std::string beside = dladdr(&kDeviceNames, &own) != 0 ? own.dli_fname : "";
  const std::string path = beside.substr(0, beside.rfind('/') + 1) + "libtaper_gpu.so";
  void* library = open_shared_library(path.c_str());
  void* entry = library ? dlsym(library, "taper_gpu_accelerator") : nullptr;
  Accelerator* opened =
      entry ? reinterpret_cast<decltype(&taper_gpu_accelerator)>(entry)(&active_accelerator) : nullptr;
  check(opened != nullptr,
        "device '{}' is not available: GPUs need libtaper_gpu.so beside the shared libtaper.so, which this "
        "build lacks",
        device);
  return *opened;
}

bool stays(const Tensor& t, Device device) {
  return !t.defined() || is_meta(t) || is_wrapped(t) || storage_of(t)->device == device;
}

}  // namespace

constinit std::atomic<Accelerator*> active_accelerator{nullptr};
constinit thread_local Device inner_device;

void copy_bytes(std::byte* to, Device to_device, const std::byte* from, Device from_device, int64_t bytes) {
  if (!to_device.is_gpu() && !from_device.is_gpu())
    std::copy_n(from, bytes, to);
  else if (bytes > 0)
    accelerator()->copy(to, to_device, from, from_device, bytes);
}

Tensor Mover::operator()(const Tensor& t) {
  if (stays(t, device_)) return t;
  const std::shared_ptr<Storage>& source = t.impl_().storage;
  std::shared_ptr<Storage>& copy = copies_[source];
  if (!copy) copy = source->mirrored && source->mirrored->device == device_ ? source->mirrored : nullptr;
  if (!copy) copy = source->copy(device_);
  Tensor result = make_view(Geometry(t));
  result.impl_().storage = copy;
  return result;
}

Tensor moved(const Tensor& t, Device device) {
  if (stays(t, device)) return t;
  Tensor result = allocate({t.shape(), t.dtype(), t.strides()}, device);
  copy_bytes(address(result), device, address(t), t.device(), storage_of(result)->size);
  return result;
}

}  // namespace detail

using detail::check;

Device::Device(std::string_view name) {
  const std::string_view kind = name.substr(0, name.find(':'));
  const auto* known = std::ranges::find(detail::kDeviceNames, kind);
  const auto type = static_cast<Type>(known - detail::kDeviceNames.begin());
  int index = -1;
  bool is_valid = known != detail::kDeviceNames.end();
  if (kind != name) {
    const auto [end, error] = std::from_chars(name.begin() + kind.size() + 1, name.end(), index);
    is_valid = is_valid && error == std::errc() && end == name.end() && index >= 0 &&
               (type >= Type::cuda || name == "cpu:0");
  }
  check(is_valid,
        "device '{}' is not available: there are 'cpu', 'meta', 'cuda', 'hip' and 'opencl', and the last "
        "three may have an index, as in 'cuda:1'",
        name);
  *this = named_(type, type >= Type::cuda ? detail::open_accelerator(name).open(type, index) : 0);
}

std::string to_string(Device device) {
  const std::string_view name = detail::kDeviceNames[static_cast<size_t>(device.type())];
  return device.is_gpu() ? detail::format("{}:{}", name, device.index()) : std::string(name);
}

Device Tensor::device() const {
  const detail::TensorImpl& t = impl_();
  return t.storage || t.symbol != detail::kNoSymbol ? detail::home_of(*this)
                                                    : Device::named_(Device::Type::meta, 0);
}

Tensor Tensor::to(Device device) const { return to(device, dtype()); }
Tensor Tensor::cpu() const { return to(Device()); }

}  // namespace taper
