#include "backends/gpu/placement.h"

#include "op_args.h"

namespace taper::detail::gpu {
namespace {

// Its other tensors are copied from anywhere, or lend only their shape, dtype or device.
bool follows_its_first(const Op& op) {
  const Parameter& first = op.parameters[0];
  return first.type == Type::tensor &&
         (&op == &op_copy_::op || &op == &op_copy::op || &op == &op_type_as::op ||
          (first.aliased && !first.written) || op.has(Tag::changes_shape));
}

// As in PyTorch, single numbers, indices and lengths may stay on the CPU.
bool may_stay_on_cpu(const Parameter& parameter, const Tensor& t) {
  const auto says = [&](std::string_view word) {
    return parameter.name.find(word) != std::string_view::npos;
  };
  return !parameter.written && (t.dim() == 0 || says("indices") || says("lengths") || says("batch_sizes"));
}

}  // namespace

Placement place(const Op& op, std::span<const Value> arguments) {
  std::optional<Device> named;
  std::optional<Device> gpu;
  std::optional<Device> stray;
  bool has_tensors = false;
  bool has_meta = false;
  const bool by_first = !arguments.empty() && follows_its_first(op);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].is<Device>()) named = arguments[i].get<Device>();
    for_tensors(arguments[i], [&](const Tensor& t) {
      has_meta = has_meta || is_meta(t);
      if (is_meta(t) || is_wrapped(t)) return;
      has_tensors = true;
      const Device device = t.device();
      if (device.is_gpu() && !gpu) gpu = device;
      // What a ref or a program has on the CPU is copied.
      if (device.is_gpu() ? device != gpu
                          : !dispatch_state().device.is_gpu() && !may_stay_on_cpu(op.parameters[i], t))
        stray = device;
    });
  }
  if (has_meta || (named && named->is_meta()) || (dispatch_state().shapes_only && !has_tensors))
    return {Device::named_(Device::Type::meta, 0)};
  if (named) return {*named, gpu.has_value()};
  if (by_first && has_tensors && !is_wrapped(arguments[0].get<Tensor>()))
    return {arguments[0].get<Tensor>().device(), gpu.has_value()};
  if (gpu && stray)
    fail("the tensors must be on one device, but are on {} and {}. Move one with .to()", *gpu, *stray);
  return {gpu.value_or(has_tensors ? Device() : dispatch_state().device), gpu.has_value()};
}

}  // namespace taper::detail::gpu
