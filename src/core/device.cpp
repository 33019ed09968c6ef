// Devices' names, and copies between devices.
#include "core/device.h"

#include <taper/ops.h>

#include <algorithm>
#include "base/text.h"

namespace taper {
namespace detail {
namespace {

// In the order of Device::Type.
constexpr std::array<std::string_view, 5> kDeviceNames = {"cpu", "meta", "cuda", "hip", "opencl"};

bool needs_no_copy(const Tensor& t, Device device) {
  return !t.defined() || is_meta(t) || is_wrapped(t) || storage_of(t)->device == device;
}

}  // namespace

void copy_bytes(std::byte* to, Device to_device, const std::byte* from, Device from_device, int64_t bytes) {
  if (bytes <= 0) return;
  // Every back end can reach host memory, so the copy is left to the other side.
  Backend& backend = backend_of(has_host_memory(from_device) ? to_device : from_device);
  backend.copy(to, to_device, from, from_device, bytes);
}

Tensor DeviceCopier::operator()(const Tensor& t) {
  if (needs_no_copy(t, device_)) return t;
  const std::shared_ptr<Storage>& source = t.impl_().storage;
  std::shared_ptr<Storage>& copy = copies_[source];
  if (!copy) {
    const bool is_there_already = source->mirrored && source->mirrored->device == device_;
    copy = is_there_already ? source->mirrored : source->copy(device_);
  }
  Tensor result = make_view(Geometry(t));
  result.impl_().storage = copy;
  return result;
}

Tensor moved(const Tensor& t, Device device) {
  if (needs_no_copy(t, device)) return t;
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
    index = detail::parse_decimal<int>(name.substr(kind.size() + 1)).value_or(-1);
    is_valid = is_valid && index >= 0 && (type >= Type::cuda || name == "cpu:0");
  }
  check(is_valid,
        "device '{}' is not available: there are 'cpu', 'meta', 'cuda', 'hip' and 'opencl', and the last "
        "three may have an index, as in 'cuda:1'",
        name);
  const bool is_fake = detail::dispatch_state().fake_devices && type != Type::meta;
  detail::Backend* backend =
      is_fake ? &detail::require_backend(named_(type, 0, true)) : detail::find_backend(type);
  check(backend != nullptr,
        "device '{}' is not available: GPUs need libtaper_gpu.so beside the shared libtaper.so, which this "
        "build lacks. Build Taper with -DTAPER_GPU=ON",
        name);
  *this = named_(type, backend->open(type, index), is_fake);
}

std::string to_string(Device device) {
  const std::string_view name = detail::kDeviceNames[static_cast<size_t>(device.type())];
  return device.is_gpu() ? detail::format("{}:{}", name, device.index()) : std::string(name);
}

Device Tensor::device() const {
  // A graph's value has no data, but reports the device that its data will be on.
  const bool is_on_meta = !impl_().storage && impl_().symbol == detail::kNoSymbol;
  return is_on_meta ? Device::named_(Device::Type::meta, 0) : detail::home_of(*this);
}

Tensor Tensor::to(Device device) const { return to(device, dtype()); }
Tensor Tensor::cpu() const { return to(Device()); }

}  // namespace taper
