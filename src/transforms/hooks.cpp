// The ways in which dispatch and autograd enter the transforms.
#include "autograd/tape.h"
#include "transforms/custom_functions.h"
#include "transforms/forward.h"
#include "transforms/reverse.h"

namespace taper::detail {
namespace {

bool has_ended_wrapper(std::span<const Value> values) {
  bool found = false;
  for (const Value& value : values) {
    for_tensors(value, [&](const Tensor& t) {
      found = found || (is_wrapper(t) && static_cast<const Link&>(*wrapper_link(t)).owner->has_ended());
    });
  }
  return found;
}

TensorList all_settled(TensorList tensors) {
  for (Tensor& t : tensors) t = settled(t);
  return tensors;
}

class Hooks final : public TransformHooks {
 public:
  void call(const Op& op, std::span<const Value> arguments, Values& results) const override {
    if (has_ended_wrapper(arguments)) return call_settled(op, arguments, results);
    Transform* transform = dispatch_state().transform;
    check(
        transform != nullptr,
        "a tensor from inside a function transform, such as vmap, is used outside it, as on another thread. "
        "Return the tensor from the transformed function");
    call_as(op, [&] { transform->handle(op, arguments, results); });
  }

  void call_below_tape(const Op& op, std::span<const Value> arguments, Values& results) const override {
    static_cast<ReverseMode&>(*dispatch_state().transform).call_unrecorded(op, arguments, results);
  }

  Tensor settled(const Tensor& t) const override { return detail::settled(t); }
  Tensor unwrapped(const Tensor& t) const override { return detail::unwrapped(t, true); }

  Tensor copy_in_order(const Tensor& t, const Shape& order) const override {
    return t.permute(order).contiguous().movedim(row_major_order(order.size()), order);
  }

  TensorList apply(const autograd::Function& function, const TensorList& inputs) const override {
    if (!dispatch_state().transform) return record_function(function, all_settled(inputs));
    return apply_with_context(function.name, with_context(function), CustomFunction::Batching::loop, inputs);
  }

  TensorList pull_back(FunctionRef<Tensor(const TensorList&)> forward, const TensorList& inputs,
                       const Tensor& grad) const override {
    const auto function = [&](const TensorList& given) { return TensorList{forward(given)}; };
    return Pullback(function, inputs)({grad}, /*retain_graph=*/false);
  }

  TensorList run_backward(const TensorList& outputs, const TensorList& inputs,
                          const autograd::Options& options, bool accumulates) const override {
    for (Transform* t = dispatch_state().transform; t; t = t->outer()) {
      auto* forward = dynamic_cast<ForwardMode*>(t);
      const auto has_tangent = [&](const Tensor& output) { return forward->tangent_of(output).defined(); };
      if (forward && std::ranges::any_of(outputs, has_tangent))
        return forward->run_backward(outputs, inputs, options, accumulates);
    }
    return run_backward_pass(all_settled(outputs), all_settled(inputs), options, accumulates);
  }

  void check_can_track(const Tensor& t) const override {
    const Transform* owner = static_cast<const Link&>(*wrapper_link(t)).owner.get();
    check(
        dynamic_cast<const ReverseMode*>(owner) && !owner->has_ended(),
        "requires_grad cannot be changed for a tensor from inside vmap or functionalize, or for one that has "
        "outlived its transform. Use func.grad or func.vjp, or call detach() on the latter");
  }

 private:
  static void call_settled(const Op& op, std::span<const Value> arguments, Values& results) {
    Values plain(arguments.begin(), arguments.end());
    for (Value& argument : plain) for_tensors(argument, [](Tensor& t) { t = detail::settled(t); });
    detail::call(op, plain, results);
    if (op.has(Tag::changes_shape) && is_wrapper(arguments[0].get<Tensor>()))
      become(arguments[0].get<Tensor>(), plain[0].get<Tensor>());
  }
};

}  // namespace

const TransformHooks& hooks_of_transforms() {
  static constinit const Hooks hooks;
  return hooks;
}

}  // namespace taper::detail
