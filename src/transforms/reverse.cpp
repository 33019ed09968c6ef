#include "transforms/reverse.h"

#include <taper/autograd.h>

#include "autograd/tape.h"
#include "op_args.h"
#include "transforms/custom_functions.h"

namespace taper::detail {

Tensor ReverseMode::make_leaf(const Tensor& t) {
  check(is_differentiable(t), "only floating-point and complex tensors can be differentiated, not {}",
        t.dtype());
  Tensor leaf = make_wrapper(t, 0, {}, false);
  set_history(leaf, {leaf_of(leaf), 0});
  return leaf;
}

Tensor ReverseMode::inner_of(const Tensor& t) const {
  const Link* link = link_of(t);
  return link ? link->inner : t;
}

Tensor ReverseMode::captured(const Tensor& t) {
  if (!t.defined() || is_wrapped(t) || owns(t)) return t;
  Tensor wrapper = make_wrapper(t, 0, {}, false);
  link_of(wrapper)->is_captured = true;
  return wrapper;
}

// The code outside has a handle without this tape's history, so it would miss the write's gradient.
void ReverseMode::check_not_captured(const Tensor& target) const {
  check(!link_of(target)->is_captured || !is_differentiable(target),
        "a value that is being differentiated cannot be written to a tensor from outside the function. Write "
        "to a clone of that tensor, or detach the value");
}

DispatchState ReverseMode::state_outside() const {
  const DispatchState& state = dispatch_state();
  return state.with_transform(outer()).with_grad(state.grad_enabled && outer_grad_enabled_);
}

void ReverseMode::handle(const Op& op, std::span<const Value> arguments, Values& results) {
  if (is_contiguous_already(op, arguments)) return results.push_back(arguments[0]);
  if (is_composite_view(op)) return decompose(op, arguments, results);
  bool is_recorded = false;
  bool has_captured = false;
  for (const Value& argument : arguments) {
    for_tensors(argument, [&](const Tensor& t) {
      const bool is_own = owns(t);
      is_recorded = is_recorded || (is_own && is_tracked(t));
      has_captured = has_captured || (!is_own && !is_wrapped(t));
    });
  }
  if (!is_recorded || !dispatch_state().grad_enabled) return call_unrecorded(op, arguments, results);

  // A tensor's own history belongs to an outer tape, and a wrapper hides it from this one.
  Values wrappers;
  if (has_captured) {
    wrappers.assign(arguments.begin(), arguments.end());
    for (Value& argument : wrappers) for_tensors(argument, [&](Tensor& t) { t = captured(t); });
    arguments = wrappers;
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (op.parameters[i].written) for_tensors(arguments[i], [&](const Tensor& t) { check_not_captured(t); });
  }
  if (op.has_gradient()) return call_tracked(op, arguments, results);
  const RefScope scope(op, arguments);
  call_tracked(op, arguments, results);
}

void ReverseMode::call_unrecorded(const Op& op, std::span<const Value> arguments, Values& results) {
  if ((op.has(Tag::changes_shape) || &op == &op_detach_::op) && owns(arguments[0].get<Tensor>()))
    return change_shape(op, arguments, results);
  Values inner(arguments.begin(), arguments.end());
  for (Value& argument : inner) for_tensors(argument, [&](Tensor& t) { t = inner_of(t); });
  const size_t first = results.size();
  {
    const DispatchGuard outside(state_outside());
    call(op, inner, results);
  }
  // Every result is wrapped, because the function may later write a differentiated value to it.
  const auto wrap_result = [&](Tensor& t) {
    for (size_t i = 0; i < inner.size(); ++i) {
      if (!inner[i].is<Tensor>() || !is_same(inner[i].get<Tensor>(), t)) continue;
      t = arguments[i].get<Tensor>();
      return;
    }
    if (!inner[0].is<Tensor>() || !is_view_of(op, t, inner[0].get<Tensor>())) {
      t = make_wrapper(t, 0, {}, false);
      return;
    }
    const Tensor source = captured(arguments[0].get<Tensor>());
    t = make_wrapper(t, 0, source, false);
    link_of(t)->is_captured = !owns(source) || link_of(source)->is_captured;
    if (dispatch_state().grad_enabled && !op.has(Tag::no_gradient)) link_view(t, source);
  };
  for (Value& result : std::span(results).subspan(first)) for_tensors(result, wrap_result);
  count_writes(op, arguments);
}

// The tape may have saved the inner tensor, so that one keeps its shape and the wrapper gets a view of it.
void ReverseMode::change_shape(const Op& op, std::span<const Value> arguments, Values& results) {
  const auto& target = arguments[0].get<Tensor>();
  Values inner(arguments.begin(), arguments.end());
  for (Value& argument : inner) for_tensors(argument, [&](Tensor& t) { t = inner_of(t); });
  Values changed;
  {
    const DispatchGuard outside(state_outside());
    const Op* view = view_op_of(op);
    call(view ? *view : op, inner, changed);
  }
  const Tensor wrapper = make_wrapper(changed[0].get<Tensor>(), 0, target, false);
  link_of(wrapper)->is_captured = link_of(target)->is_captured;
  become_wrapper(target, wrapper);
  results.emplace_back(target);
}

TensorList ReverseMode::apply(const CustomFunction& function, const TensorList& inputs) {
  TensorList wrappers;
  for (const Tensor& t : inputs) {
    edge_of(
        wrappers.emplace_back(captured(t)));  // A view's history can only be updated inside the transform.
  }
  const DispatchState outside = state_outside();
  CustomFunction recorded = function;
  recorded.forward = [&](const TensorList& /*wrappers*/) {
    TensorList inner;
    for (const Tensor& t : wrappers) inner.push_back(inner_of(t));
    const DispatchGuard guard(outside.with_mode(dispatch_state().mode));
    TensorList outputs = apply_custom(function, inner);
    for (Tensor& t : outputs) {
      const std::optional<size_t> input = position_in(inner, t);
      if (t.defined()) t = input ? wrappers[*input] : make_wrapper(t, 0, {}, false);
    }
    return outputs;
  };
  recorded.setup = [&](const TensorList& given, const TensorList& outputs) {
    const DispatchGuard inside(dispatch_state().with_transform(this));
    CustomFunction::Context context = function.setup(given, outputs);
    for (Tensor& t : context.saved) t = captured(t);
    if (is_tracked(wrappers))
      std::ranges::for_each(context.dirty, [&](const Tensor& t) { check_not_captured(t); });
    return context;
  };
  return record_custom(recorded, wrappers);
}

Pullback::Pullback(FunctionRef<TensorList(const TensorList&)> function, const TensorList& primals) {
  const auto place_on_tape = [](const Tensor& t, Edge edge) {
    return with_history(outline(t), std::move(edge));
  };
  const Active<ReverseMode> reverse;
  const DispatchGuard recording(dispatch_state().with_grad(true).with_packer(nullptr));
  TensorList inputs;
  for (const Tensor& t : primals) {
    const Tensor& input = inputs.emplace_back(t.defined() ? reverse->make_leaf(settled(t)) : t);
    leaves_.push_back(t.defined() ? place_on_tape(input, edge_of(input)) : t);
  }
  for (const Tensor& result : function(inputs)) {
    const Tensor t = settled(result);
    roots_.push_back(reverse->owns(t) ? place_on_tape(t, edge_of(t)) : Tensor());
    outputs.push_back(reverse->inner_of(t));
  }
}

TensorList Pullback::operator()(const TensorList& cotangents, bool retain_graph) const {
  check(cotangents.size() == roots_.size(), "there are {} cotangents for {} outputs", cotangents.size(),
        roots_.size());
  TensorList roots;
  autograd::Options options{.retain_graph = retain_graph, .create_graph = dispatch_state().grad_enabled};
  for (size_t i = 0; i < roots_.size(); ++i) {
    if (!cotangents[i].defined() || !is_tracked(roots_[i])) continue;
    roots.push_back(roots_[i]);
    options.grad_outputs.push_back(cotangents[i]);
  }
  TensorList targets;
  std::ranges::copy_if(leaves_, std::back_inserter(targets), &Tensor::defined);
  const TensorList found =
      roots.empty() ? TensorList(targets.size()) : run_backward_pass(roots, targets, options, false);
  TensorList grads;
  auto next = found.begin();
  for (const Tensor& leaf : leaves_) {
    Tensor grad = leaf.defined() ? settled(*next++) : Tensor();
    if (leaf.defined() && !grad.defined())
      grad = zeros(sizes_of(leaf), leaf.dtype(), std::nullopt, home_of(leaf));
    grads.push_back(std::move(grad));
  }
  return grads;
}

}  // namespace taper::detail
