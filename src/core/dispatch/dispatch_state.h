// The settings of a thread that decide what an operator call does, and the one guard that changes them.
#pragma once

#include <taper/tensor.h>

#include <functional>
#include <optional>

#include "core/source_info.h"

namespace taper::detail {

class Mode;
class Replay;
class Transform;

// Takes a tensor that autograd would save, and returns a function that gives the tensor back.
using SavedTensorPacker = std::function<std::function<Tensor()>(const Tensor&)>;

// As in PyTorch, a user turns autocast on for the CPU and for accelerators separately. Each back end says
// which of the two settings its devices follow.
enum class AutocastGroup : uint8_t { cpu, accelerators };

// The low-precision types that a user's autocast blocks ask for. An empty type means that autocast is off.
struct AutocastBlocks {
  bool any() const { return cpu || accelerators; }
  std::optional<DType>& of(AutocastGroup group) { return group == AutocastGroup::cpu ? cpu : accelerators; }
  std::optional<DType> on(Device device) const;

  // The types in force on this thread.
  static AutocastBlocks current();
  // Puts these types in force on this thread.
  void enter() const;

  std::optional<DType> cpu;
  std::optional<DType> accelerators;
};

struct DispatchState {
  // The innermost function transform, such as vmap. Transforms see a call before autograd and the modes do.
  Transform* transform = nullptr;
  // The innermost mode, which sees each call before the other modes do.
  Mode* mode = nullptr;
  // The source of the graph node or backward node that is running. New nodes and profiles are labelled with
  // it.
  const SourceInfos* sources = nullptr;
  // Set while a computation is repeated for the backward pass.
  Replay* replay = nullptr;
  // Set while something other than the tape, such as a checkpoint, keeps the saved tensors.
  const SavedTensorPacker* packer = nullptr;
  // The share of its activations that a compiled graph may save for the backward pass.
  double memory_budget = 1;
  // The device of the operator, gradient rule or program that is running. Factories such as zeros() create
  // their results there, and operands on the CPU are copied there.
  Device device;
  // Whether calls on tensors that require grad are recorded on the tape.
  bool grad_enabled = true;
  // Whether factories create meta tensors. A ref that was given a meta tensor sets this, so that the masks
  // and zeros that it creates take no memory.
  bool shapes_only = false;
  // Whether a device's name means a fake device. A FakeTensorMode sets this.
  bool fake_devices = false;
  // Autocast's low-precision type. Inside a user's block it only says that autocast is on for some device,
  // and `autocast_blocks` has the types. Otherwise it comes from a graph node, and holds on every device.
  std::optional<DType> autocast_type;
  AutocastBlocks autocast_blocks;

  // The states that the library's entry points run in. Each is derived from the caller's state.

  // For Taper's own computations on weights and constants: optimizing, packing, quantizing and saving.
  // The results must be real tensors on the CPU, whatever the caller was doing.
  DispatchState for_internal_work() const {
    DispatchState state = for_kernel().on_device(Device()).with_shapes_only(false).with_sources(nullptr);
    return state.with_packer(nullptr).with_fake_devices(false);
  }
  // For a call of a program. The program has chosen its graph by the caller's autocast type, and the casts
  // are part of that graph.
  DispatchState for_program() const { return without_autocast(); }
  // For the backward pass, whose types were decided by the forward pass.
  DispatchState for_backward(bool create_graph) const { return without_autocast().with_grad(create_graph); }
  // For a user's function that an operator calls. Its factories create tensors on the CPU, as they do
  // outside.
  DispatchState for_callback() const { return on_device(Device::named_(Device::Type::cpu, 0, fake_devices)); }
  // For a kernel or a shape function that calls other operators. Those calls are invisible to the caller.
  DispatchState for_kernel() const {
    return with_transform(nullptr).with_mode(nullptr).with_grad(false).without_autocast();
  }

  // Copies of this state with one setting changed.

  DispatchState with_transform(Transform* value) const { return with(&DispatchState::transform, value); }
  DispatchState with_mode(Mode* value) const { return with(&DispatchState::mode, value); }
  DispatchState with_sources(const SourceInfos* value) const { return with(&DispatchState::sources, value); }
  DispatchState with_replay(Replay* value) const { return with(&DispatchState::replay, value); }
  DispatchState with_packer(const SavedTensorPacker* value) const {
    return with(&DispatchState::packer, value);
  }
  DispatchState with_memory_budget(double value) const { return with(&DispatchState::memory_budget, value); }
  DispatchState on_device(Device value) const { return with(&DispatchState::device, value); }
  DispatchState with_grad(bool value) const { return with(&DispatchState::grad_enabled, value); }
  DispatchState with_shapes_only(bool value) const { return with(&DispatchState::shapes_only, value); }
  DispatchState with_fake_devices(bool value) const { return with(&DispatchState::fake_devices, value); }
  DispatchState with_autocast_type(std::optional<DType> value) const {
    return with(&DispatchState::autocast_type, value);
  }
  DispatchState with_autocast_blocks(AutocastBlocks value) const {
    return with(&DispatchState::autocast_blocks, value);
  }
  DispatchState without_autocast() const { return with_autocast_type(std::nullopt).with_autocast_blocks({}); }

 private:
  template <class T>
  DispatchState with(T DispatchState::* setting, T value) const {
    DispatchState state = *this;
    state.*setting = value;
    return state;
  }
};

// This thread's state. It is reached through a function because a thread_local variable cannot be exported
// from a Windows DLL. The attribute lets the compiler merge repeated calls.
[[gnu::const]] DispatchState& dispatch_state() noexcept;

// Gives this thread another state for the guard's lifetime:
//
//   const DispatchGuard guard(dispatch_state().with_grad(true).on_device(device));
class DispatchGuard {
 public:
  explicit DispatchGuard(const DispatchState& state)
      : current_(dispatch_state()), saved_(current_), changed_mode_(state.mode != saved_.mode) {
    current_ = state;
  }
  DispatchGuard(const DispatchGuard&) = delete;
  DispatchGuard& operator=(const DispatchGuard&) = delete;
  ~DispatchGuard() {
    // A user's callback may have ended a mode, such as a FLOP counter. That mode must not come back.
    if (!changed_mode_) saved_.mode = current_.mode;
    current_ = saved_;
  }

 private:
  DispatchState& current_;
  DispatchState saved_;
  bool changed_mode_;
};

// The most common guard, which turns gradient recording off.
struct NoGrad : DispatchGuard {
  NoGrad() : DispatchGuard(dispatch_state().with_grad(false)) {}
};

}  // namespace taper::detail
