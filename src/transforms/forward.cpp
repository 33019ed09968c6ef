#include "transforms/forward.h"

#include "autograd/tape.h"
#include "op_args.h"
#include "transforms/custom_functions.h"
#include "transforms/viewed_value.h"

namespace taper::detail {
namespace {

// Gives a tangent the dtype and the sizes of its tensor.
Tensor conform_tangent(Tensor tangent, const Tensor& like) {
  if (is_complex(tangent.dtype()) && !is_complex(like.dtype())) tangent = real(tangent);
  if (tangent.dtype() != like.dtype()) tangent = tangent.to(like.dtype());
  return tangent.shape() == like.shape() ? tangent : tangent.expand(sizes_of(like));
}

}  // namespace

void ForwardMode::end() {
  foreign_.clear();
  Transform::end();
}

std::shared_ptr<ViewedValue> ForwardMode::find(const Tensor& t) const {
  if (const Link* link = link_of(t)) return link->value;
  const auto found = foreign_.find(&t.impl_());
  return found == foreign_.end() ? nullptr : found->second.tangent;
}

std::shared_ptr<ViewedValue> ForwardMode::find_or_add(const Tensor& t) {
  std::shared_ptr<ViewedValue> value = find(t);
  if (value) return value;
  value = std::make_shared<ViewedValue>(t, Tensor());
  replace(t, value);
  return value;
}

void ForwardMode::attach(const Tensor& t, std::shared_ptr<ViewedValue> value) {
  auto link = std::make_shared<Link>();
  link->next = std::move(t.impl_().transformed);
  link->owner = shared_from_this();
  link->value = std::move(value);
  t.impl_().transformed = std::move(link);
}

void ForwardMode::attach_tangent(const Tensor& t, const Tensor& tangent) {
  if (tangent.defined() && is_differentiable(t))
    attach(t, std::make_shared<ViewedValue>(t, conform_tangent(tangent, t)));
}

void ForwardMode::replace(const Tensor& t, std::shared_ptr<ViewedValue> value) {
  if (Link* link = link_of(t)) {
    link->value = std::move(value);
    return;
  }
  if (foreign_.size() >= foreign_to_sweep_) {
    std::erase_if(foreign_, [](const auto& entry) { return entry.first->references == 1; });
    foreign_to_sweep_ = 2 * foreign_.size() + 16;
  }
  foreign_[&t.impl_()] = {t, std::move(value)};
}

Tensor ForwardMode::make_dual(const Tensor& primal, const Tensor& tangent) {
  check(is_differentiable(primal) && is_differentiable(tangent),
        "a primal and its tangent must be floating-point or complex, but they are {} and {}", primal.dtype(),
        tangent.dtype());
  check(primal.shape() == tangent.shape(), "a tangent of shape {} does not match its primal of shape {}",
        tangent.shape(), primal.shape());
  check(!tangent_of(primal).defined(), "the primal has a tangent already. Use func.jvp to nest forward mode");
  const Outside outside(*this);
  Tensor dual = primal.alias();
  attach_tangent(dual, tangent);
  return dual;
}

Tensor ForwardMode::tangent_of(const Tensor& t) {
  const std::shared_ptr<ViewedValue> value = t.defined() ? find(t) : nullptr;
  if (!value) return {};
  const Outside outside(*this);
  return value->get();
}

Tensor ForwardMode::primal_of(const Tensor& t) {
  const Outside outside(*this);
  return t.defined() && find(t) ? t.alias() : t;
}

std::optional<Values> ForwardMode::tangents_of(std::span<const Value> arguments) {
  std::optional<Values> tangents;
  for (size_t i = 0; i < arguments.size(); ++i) {
    Value tangent;
    if (arguments[i].is<Tensor>()) {
      tangent = tangent_of(arguments[i].get<Tensor>());
    } else if (arguments[i].is<TensorList>()) {
      TensorList list;
      for (const Tensor& t : arguments[i].get<TensorList>()) list.push_back(tangent_of(t));
      if (std::ranges::any_of(list, &Tensor::defined)) tangent = std::move(list);
    }
    if (tangent.is_none()) continue;
    if (!tangents) tangents.emplace(arguments.size());
    (*tangents)[i] = std::move(tangent);
  }
  return tangents;
}

void ForwardMode::handle(const Op& op, std::span<const Value> arguments, Values& results) {
  if (has_ended()) return pass_on(op, arguments, results);
  if (writes_arguments(op)) return write(op, arguments, results);
  if (op.has(Tag::no_gradient) || op.returns == Returns::scalar || op.returns == Returns::nothing)
    return pass_on(op, arguments, results);
  if (is_contiguous_already(op, arguments)) return results.push_back(arguments[0]);
  if (op.rules->view || &op == &op_reshape::op) return take_view(op, arguments, results);
  if (is_composite_view(op) || (op.parameters[0].aliased && op.returns == Returns::tensors))
    return decompose(op, arguments, results);
  const std::optional<Values> tangents = tangents_of(arguments);
  if (!tangents) return pass_on(op, arguments, results);
  if (has_tangents_from_ref(op, *tangents)) {
    const Scoped statistics(is_updating_statistics_,
                            is_updating_statistics_ || op.has(Tag::updates_statistics));
    return decompose(op, arguments, results);
  }

  const Outside outside(*this);
  const size_t first = results.size();
  const TensorList computed = call_with_tangents(op, arguments, *tangents, results);
  const TensorList outputs = flatten_results(std::span(results).subspan(first));
  for (size_t i = 0; i < computed.size(); ++i) {
    const bool is_argument =
        outputs[i].defined() && arguments[0].is<Tensor>() && is_same(outputs[i], arguments[0].get<Tensor>());
    if (!is_argument) attach_tangent(outputs[i], computed[i]);
  }
}

// A view is followed even if it has no tangent, because a later write may give it or its source one.
void ForwardMode::take_view(const Op& op, std::span<const Value> arguments, Values& results) {
  const Outside outside(*this);
  call(op, arguments, results);
  const auto& source = arguments[0].get<Tensor>();
  const auto& view = results.back().get<Tensor>();
  if (!is_differentiable(source) || is_same(view, source)) return;
  if (is_view_of(op, view, source))
    return attach(view, std::make_shared<ViewedValue>(view, find_or_add(source), op, arguments));
  if (const Tensor tangent = tangent_of(source); tangent.defined())
    attach_tangent(view, tangent.reshape(sizes_of(view)));
}

void ForwardMode::write(const Op& op, std::span<const Value> arguments, Values& results) {
  const Tensor target =
      op.parameters[0].written && arguments[0].is<Tensor>() ? arguments[0].get<Tensor>() : Tensor();
  if (op.has(Tag::changes_shape) || &op == &op_detach_::op) {
    const std::shared_ptr<ViewedValue> old = find(target);
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the call changes the shape in place.
    const Shape shape = target.shape();
    const Op* view = &op == &op_detach_::op ? nullptr : view_op_of(op);
    pass_on(op, arguments, results);
    if (old && view)
      replace(target, std::make_shared<ViewedValue>(target, old, *view, arguments));
    else if (old && (&op == &op_detach_::op || target.shape() != shape))
      replace(target, std::make_shared<ViewedValue>(target, Tensor()));
    return;
  }
  const std::optional<Values> tangents = tangents_of(arguments);
  if (!tangents || is_updating_statistics_) return pass_on(op, arguments, results);
  const bool is_copy = &op == &op_copy_::op;
  if (is_copy || (op.has(Tag::random) && op.rules->has_kernel)) {  // The old value plays no part in the new.
    const Outside outside(*this);
    call(op, arguments, results);
    const Tensor tangent = is_copy ? (*tangents)[1].as<Tensor>() : Tensor();
    if (is_differentiable(target))
      find_or_add(target)->set(tangent.defined() ? conform_tangent(tangent, target) : tangent);
    return;
  }
  if (runs_as_functional(op)) return call_overwriting(op, arguments, results);
  check(op.rules->has_ref, "it writes to an argument, and has no rule for forward mode");
  decompose(op, arguments, results);
}

TensorList ForwardMode::apply(const CustomFunction& function, const TensorList& inputs) {
  TensorList tangents;
  for (const Tensor& t : inputs) tangents.push_back(tangent_of(t));
  const Outside outside(*this);
  TensorList outputs = apply_custom(function, inputs);
  if (std::ranges::none_of(tangents, &Tensor::defined)) return outputs;

  CustomFunction::Context context = function.setup(inputs, outputs);
  // A tape records a user's operator as a custom function of its name. Such an operator has only a gradient.
  if (const Op* op = find_op(function.name); op && op->custom) {
    context.jvp = [&](const TensorList& saved, const TensorList& directions) {
      return transposed([&](const TensorList& grads) { return context.backward(saved, grads); }, outputs,
                        directions, /*is_users=*/true);
    };
  }
  check(context.jvp != nullptr, "{} has no jvp, which forward mode needs. Define one", function.name);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!tangents[i].defined() && context.materializes_grads && is_differentiable(inputs[i]))
      tangents[i] = zeros_for(inputs[i]);
    // The rule may change this tangent in place, as the function did its input.
    if (tangents[i].defined() && position_in(context.dirty, inputs[i])) tangents[i] = tangents[i].clone();
  }
  const TensorList computed = context.jvp(context.saved_for_forward, tangents);
  check(computed.size() == outputs.size(), "the jvp of {} returned {} tangents for {} outputs", function.name,
        computed.size(), outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    Tensor& output = outputs[i];
    if (!is_differentiable(output) || position_in(context.non_differentiable, output)) continue;
    check(!computed[i].defined() || computed[i].shape() == output.shape(),
          "the jvp of {} returned a tangent of shape {} for an output of shape {}", function.name,
          computed[i].defined() ? computed[i].shape() : Shape(), output.shape());
    if (position_in(context.dirty, output)) {
      find_or_add(output)->set(computed[i].defined() ? conform_tangent(computed[i], output) : Tensor());
    } else {
      output = output.alias();  // The function may have returned a tensor that exists elsewhere.
      attach_tangent(output, computed[i]);
    }
  }
  return outputs;
}

// The order of two derivatives does not matter, so the tangent of a gradient is the gradient of the outputs'
// tangents. Where the seeds have tangents too, the product rule adds a term.
TensorList ForwardMode::run_backward(const TensorList& outputs, const TensorList& inputs,
                                     const autograd::Options& options, bool accumulates) {
  constexpr const char* kCure = "Use func.jvp over func.grad or func.vjp";
  check(dispatch_state().transform == this && (is_block_ || !accumulates),
        "this backward pass cannot carry the tangents of forward mode. {}", kCure);
  const Outside outside(*this);
  const auto run = [&](const TensorList& roots, const autograd::Options& how) {
    return transform_hooks()->run_backward(roots, inputs, how, accumulates);
  };
  if (accumulates) return run(outputs, options);
  for (const Tensor& input : inputs) {
    check(!is_tracked(tangent_of(input)),
          "an input of the backward pass has a tangent that requires grad. {}", kCure);
  }
  TensorList roots;
  autograd::Options of_tangents{.retain_graph = true, .create_graph = options.create_graph};
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor seed = i < options.grad_outputs.size() ? options.grad_outputs[i] : Tensor();
    if (const Tensor tangent = tangent_of(outputs[i]); is_tracked(tangent)) {
      roots.push_back(tangent);
      of_tangents.grad_outputs.push_back(seed);
    }
    if (const Tensor tangent = tangent_of(seed); tangent.defined()) {
      roots.push_back(outputs[i]);
      of_tangents.grad_outputs.push_back(tangent);
    }
  }
  const TensorList tangents = roots.empty() ? TensorList(inputs.size()) : run(roots, of_tangents);
  TensorList grads = run(outputs, options);
  for (size_t i = 0; i < grads.size(); ++i) {
    if (grads[i].defined() && tangents[i].defined()) attach_tangent(grads[i] = grads[i].alias(), tangents[i]);
  }
  return grads;
}

}  // namespace taper::detail
