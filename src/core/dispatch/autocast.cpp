#include "core/dispatch/autocast.h"

#include <taper/autocast.h>
#include "core/device.h"

namespace taper {
namespace detail {
namespace {

constexpr Tag kCasts = Tag::autocast_low | Tag::autocast_float | Tag::autocast_promote;

bool is_castable(const Tensor& t) {
  return (is_half(t.dtype()) || t.dtype() == DType::float32) && !is_wrapped(t);
}

}  // namespace

constinit thread_local std::optional<DType> autocast_type;

constinit thread_local AutocastBlocks autocast_blocks;

AutocastBlocks AutocastBlocks::current() {
  const bool is_users = autocast_type && (autocast_blocks.cpu || autocast_blocks.gpu);
  return is_users ? autocast_blocks : AutocastBlocks{autocast_type, autocast_type};
}

void AutocastBlocks::enter() const {
  autocast_blocks = *this;
  autocast_type = gpu ? gpu : cpu;
}

// A ref that has a gradient of its own must reach autograd whole, and so must an in-place or `out` form.
bool may_autocast(const Op& op) {
  return op.has(kCasts) || !(op.rules->has_kernel || op.functional || op.has_gradient() ||
                             op.has(Tag::autocast_whole | Tag::widen_half | Tag::no_gradient));
}

void call_under_autocast(const Op& op, std::span<const Value> arguments, Values& results) {
  if (autocast_blocks.gpu || (autocast_blocks.cpu && accelerator())) {
    Device device;
    for (const Value& argument : arguments)
      for_tensors(argument, [&](const Tensor& t) { device = t.device().is_gpu() ? t.device() : device; });
    const Autocast chosen(autocast_type, autocast_blocks.on(device));
    const Scoped decided(autocast_blocks, AutocastBlocks());
    return autocast_type ? call_under_autocast(op, arguments, results) : call(op, arguments, results);
  }
  if (may_autocast(op) && !op.has(kCasts)) return call_ref(op, arguments, results);
  DType dtype = op.has(Tag::autocast_float) ? DType::float32 : autocast_type.value_or(DType::float32);
  const Autocast off(autocast_type, std::nullopt);
  if (!op.has(kCasts)) return call(op, arguments, results);
  Values cast(arguments.begin(), arguments.end());
  for (const Value& argument : cast) {
    for_tensors(argument, [&](const Tensor& t) {
      if (op.has(Tag::autocast_promote) && is_castable(t) && t.dtype() != dtype) dtype = DType::float32;
    });
  }
  for (Value& argument : cast)
    for_tensors(argument, [&](Tensor& t) { t = is_castable(t) ? t.to(dtype) : t; });
  call(op, cast, results);
}

}  // namespace detail

using detail::AutocastBlocks;

AutocastGuard::AutocastGuard(Device device, DType dtype, bool enabled) {
  detail::check(!device.is_meta(), "the meta device has no autocast");
  detail::check(!enabled || detail::is_half(dtype), "autocast takes bfloat16 or float16, not {}", dtype);
  AutocastBlocks blocks = AutocastBlocks::current();
  cpu_before_ = blocks.cpu;
  gpu_before_ = blocks.gpu;
  (device.is_gpu() ? blocks.gpu : blocks.cpu) = enabled ? std::optional(dtype) : std::nullopt;
  blocks.enter();
}

AutocastGuard::~AutocastGuard() { AutocastBlocks{cpu_before_, gpu_before_}.enter(); }

bool is_autocast_enabled(Device device) {
  const AutocastBlocks blocks = AutocastBlocks::current();
  return !device.is_meta() && (device.is_gpu() ? blocks.gpu : blocks.cpu).has_value();
}

}  // namespace taper
