#include "core/dispatch/autocast.h"

#include <taper/autocast.h>

namespace taper {
namespace detail {
namespace {

constexpr Tag kCasts = Tag::autocast_low | Tag::autocast_float | Tag::autocast_promote;

bool is_castable(const Tensor& t) {
  return (is_half(t.dtype()) || t.dtype() == DType::float32) && !is_wrapped(t);
}

// The type that the arguments of an operator with one of kCasts are cast to.
DType autocast_target(const Op& op, std::span<const Value> arguments, DType low) {
  if (op.has(Tag::autocast_float)) return DType::float32;
  DType target = low;
  if (op.has(Tag::autocast_promote)) {
    for (const Value& argument : arguments) {
      for_tensors(argument, [&](const Tensor& t) {
        if (is_castable(t) && t.dtype() != low) target = DType::float32;
      });
    }
  }
  return target;
}

// Makes the call with `low` as the low-precision type.
void cast_and_call(const Op& op, std::span<const Value> arguments, DType low, Values& results) {
  // The calls inside the ref are cast one by one.
  if (may_autocast(op) && !op.has(kCasts)) return call_ref(op, arguments, results);
  const DispatchGuard guard(dispatch_state().without_autocast());
  if (!op.has(kCasts)) return call(op, arguments, results);
  const DType target = autocast_target(op, arguments, low);
  Values cast(arguments.begin(), arguments.end());
  for (Value& argument : cast) {
    for_tensors(argument, [&](Tensor& t) {
      if (is_castable(t)) t = t.to(target);
    });
  }
  call(op, cast, results);
}

}  // namespace

std::optional<DType> AutocastBlocks::on(Device device) const {
  return backend_of(device).capabilities.autocast_group == AutocastGroup::cpu ? cpu : accelerators;
}

AutocastBlocks AutocastBlocks::current() {
  const DispatchState& state = dispatch_state();
  const bool is_in_users_block = state.autocast_type && state.autocast_blocks.any();
  return is_in_users_block ? state.autocast_blocks : AutocastBlocks{state.autocast_type, state.autocast_type};
}

void AutocastBlocks::enter() const {
  dispatch_state().autocast_blocks = *this;
  dispatch_state().autocast_type = accelerators ? accelerators : cpu;
}

// Autocast looks inside a ref, unless autograd must see the operator whole: that is so if the operator has a
// gradient rule of its own, or is an in-place or `out` variant.
bool may_autocast(const Op& op) {
  const bool runs_whole = op.rules->has_kernel || op.functional || op.has_gradient() ||
                          op.has(Tag::autocast_whole | Tag::widen_half | Tag::no_gradient);
  return op.has(kCasts) || !runs_whole;
}

void call_under_autocast(const Op& op, std::span<const Value> arguments, Values& results) {
  const DispatchState& state = dispatch_state();
  const AutocastBlocks blocks = state.autocast_blocks;

  if (blocks.any()) {
    // With only a block for the CPU, `autocast_type` is already right for the calls that it applies to.
    const std::optional<DType> for_device = blocks.on(device_of(arguments));
    if (blocks.accelerators || !for_device) {
      // The arguments' device decides for the calls inside the operator too.
      const DispatchGuard guard(state.without_autocast().with_autocast_type(for_device));
      return for_device ? cast_and_call(op, arguments, *for_device, results) : call(op, arguments, results);
    }
  }
  cast_and_call(op, arguments, state.autocast_type.value_or(DType::float32), results);
}

}  // namespace detail

using detail::AutocastBlocks;

AutocastGuard::AutocastGuard(Device device, DType dtype, bool enabled) {
  detail::check(!device.is_meta(), "the meta device has no autocast");
  detail::check(!enabled || detail::is_half(dtype), "autocast takes bfloat16 or float16, not {}", dtype);
  AutocastBlocks blocks = AutocastBlocks::current();
  cpu_before_ = blocks.cpu;
  gpu_before_ = blocks.accelerators;
  const detail::AutocastGroup group = detail::backend_of(device).capabilities.autocast_group;
  blocks.of(group) = enabled ? std::optional(dtype) : std::nullopt;
  blocks.enter();
}

AutocastGuard::~AutocastGuard() { AutocastBlocks{cpu_before_, gpu_before_}.enter(); }

bool is_autocast_enabled(Device device) {
  return !device.is_meta() && AutocastBlocks::current().on(device).has_value();
}

}  // namespace taper
