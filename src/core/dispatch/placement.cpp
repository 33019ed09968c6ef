#include "core/dispatch/placement.h"

#include <bit>

#include "base/numbers.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// Whether the operator runs where its first argument is. Its other tensors may be anywhere, because they are
// copied, or only lend their shape, type or device.
bool follows_first_argument(const Op& op) {
  const Parameter& first = op.parameters[0];
  return first.type == Type::tensor &&
         (&op == &op_copy_::op || &op == &op_copy::op || &op == &op_type_as::op ||
          (first.aliased && !first.written) || op.has(Tag::changes_shape));
}

// As in PyTorch, single numbers, indices and lengths may stay on the CPU.
bool may_stay_on_cpu(const Parameter& parameter, const Tensor& t) {
  const auto is_named = [&](std::string_view word) {
    return parameter.name.find(word) != std::string_view::npos;
  };
  return !parameter.written &&
         (t.dim() == 0 || is_named("indices") || is_named("lengths") || is_named("batch_sizes"));
}

}  // namespace

CallPlacement place(const Op& op, std::span<const Value> arguments) {
  std::optional<Device> named;  // By a `device` argument.
  std::optional<Device> gpu;    // Of the first tensor that is on one.
  std::optional<Device> stray;  // Of a tensor that cannot be used with that GPU.
  std::optional<Device> cpu;    // Fake if any tensor on the CPU is.
  bool has_tensors = false;
  bool has_meta = false;
  const bool by_first = !arguments.empty() && follows_first_argument(op);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].is<Device>()) named = arguments[i].get<Device>();
    for_tensors(arguments[i], [&](const Tensor& t) {
      has_meta = has_meta || is_meta(t);
      if (is_meta(t) || is_wrapped(t)) return;
      has_tensors = true;
      const Device device = t.device();
      if (device.is_gpu() && !gpu) gpu = device;
      if (!device.is_gpu() && (!cpu || device.is_fake())) cpu = device;
      // Inside a ref or a program that runs on a GPU, any tensor on the CPU is copied as needed.
      const bool may_be_on_cpu = dispatch_state().device.is_gpu() || may_stay_on_cpu(op.parameters[i], t);
      if (device.is_gpu() ? device != gpu : !may_be_on_cpu) stray = device;
    });
  }
  if (has_meta || (named && named->is_meta()) || (dispatch_state().shapes_only && !has_tensors))
    return {Device::named_(Device::Type::meta, 0)};
  if (named) return {*named, gpu.has_value()};
  if (by_first && has_tensors && !is_wrapped(arguments[0].get<Tensor>()))
    return {arguments[0].get<Tensor>().device(), gpu.has_value()};
  if (gpu && stray)
    fail("the tensors must be on one device, but are on {} and {}. Move one with .to()", *gpu, *stray);
  return {gpu.value_or(cpu.value_or(dispatch_state().device)), gpu.has_value()};
}

bool is_device_neutral(const Op& op) {
  if (op.is_derived() || op.custom || op.rules->view) return true;
  if (!op.rules->is_direct || &op == &op__local_scalar_dense::op) return false;
  return op.returns == Returns::scalar || op.has(Tag::changes_shape | Tag::reads_strides) ||
         (!op.parameters[0].written && (op.parameters[0].aliased || op.returns == Returns::nothing));
}

void move_results(const Op& op, std::span<Value> results, Device device) {
  if (op.parameters[0].aliased) return;
  for (Value& result : results) {
    for_tensors(result, [&](Tensor& t) {
      if (t.device() == Device() && !is_meta(t)) t = t.to(device);
    });
  }
}

int64_t gpu_block_size(int64_t bytes) {
  return round_up(std::max<int64_t>(bytes, 1), std::max<int64_t>(std::bit_floor<uint64_t>(bytes) / 8, 512));
}

}  // namespace taper::detail
