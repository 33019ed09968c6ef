// Custom autograd functions, whose forward and backward the user writes.
#include <taper/autograd.h>
#include <taper/ops.h>

#include "autograd/custom_function.h"
#include "autograd/saved.h"

namespace taper::detail {

class FunctionBackward : public BackwardNode {
 public:
  explicit FunctionBackward(const autograd::Function& function)
      : name_(function.name), backward_(function.backward) {}

  TensorList apply(TensorList grads, const std::vector<bool>& /*needs*/,
                   const std::shared_ptr<BackwardNode>& /*self*/) override {
    for (size_t i = 0; materializes_grads && i < grads.size(); ++i) {
      if (!grads[i].defined() && results[i].defined())
        grads[i] = zeros(results[i].shape(), results[i].dtype());
    }
    TensorList input_grads = backward_(autograd::FunctionContext(*this), grads);
    check(input_grads.size() == inputs.size(), "the backward of {} returned {} gradients for {} inputs",
          name_, input_grads.size(), inputs.size());
    return input_grads;
  }

  void release() override {
    is_released = is_released || !saved.empty();
    saved.clear();
  }

  std::string name() const override { return name_; }

  std::weak_ptr<BackwardNode> self;
  // What forward() has told its context. They are emptied when it returns, as they would keep this node
  // alive.
  TensorList to_save;
  TensorList dirty;
  TensorList non_differentiable;
  // All results, without data. Unlike `outputs`, this includes those that have no gradient.
  TensorList results;
  std::vector<SavedTensor> saved;
  // Under a transform the node is on no tape, and only serves as the context. It then has these saved
  // tensors.
  std::optional<TensorList> given;
  bool materializes_grads = true;
  bool is_released = false;

 private:
  std::string name_;
  std::function<TensorList(const autograd::FunctionContext&, const TensorList&)> backward_;
};

std::optional<size_t> position_in(const TensorList& list, const Tensor& t) {
  for (size_t i = 0; i < list.size(); ++i) {
    if (t.defined() && list[i].defined() && is_same(list[i], t)) return i;
  }
  return std::nullopt;
}

}  // namespace taper::detail

namespace taper::autograd {

using namespace detail;

void FunctionContext::save_for_backward(const TensorList& tensors) const { node_.to_save = tensors; }
void FunctionContext::mark_dirty(const TensorList& inputs) const { node_.dirty = inputs; }
void FunctionContext::mark_non_differentiable(const TensorList& outputs) const {
  node_.non_differentiable = outputs;
}
void FunctionContext::set_materialize_grads(bool materialize) const {
  node_.materializes_grads = materialize;
}

bool FunctionContext::needs_input_grad(size_t index) const {
  check_index(index < node_.inputs.size(), "{} has no input {}", node_.name(), index);
  return node_.given || node_.inputs[index].node != nullptr;
}

TensorList FunctionContext::saved_tensors() const {
  if (node_.given) return *node_.given;
  check_not_released(node_.is_released, node_);
  TensorList tensors;
  for (const SavedTensor& saved : node_.saved) tensors.push_back(saved.unpack(node_.self.lock()));
  return tensors;
}

TensorList Function::operator()(const TensorList& inputs) const {
  if (dispatch_state().transform || is_transformed(inputs)) return transform_hooks()->apply(*this, inputs);
  return record_function(*this, inputs);
}

}  // namespace taper::autograd

namespace taper::detail {
namespace {

using autograd::FunctionContext;

bool is_among(const TensorList& list, const Tensor& t) { return position_in(list, t).has_value(); }

}  // namespace

TensorList record_function(const autograd::Function& function, const TensorList& inputs) {
  const EagerScope eagerly;
  const bool records = dispatch_state().grad_enabled && is_tracked(inputs);
  std::vector<Edge> edges;
  for (const Tensor& t : inputs) edges.push_back(records ? edge_of(t) : Edge());
  const auto node = make_backward_node<FunctionBackward>(function);
  node->self = node;
  node->inputs = std::move(edges);
  TensorList results;
  {
    const NoGrad no_grad;
    results = function.forward(FunctionContext(*node), inputs);
  }
  if (!records) return results;

  const TensorList to_save = std::move(node->to_save);
  const TensorList dirty = std::move(node->dirty);
  const TensorList non_differentiable = std::move(node->non_differentiable);
  const TensorList returned = results;  // The handles in `results` are replaced below.
  for (const Tensor& t : dirty) {
    check(is_among(inputs, t) && is_among(results, t),
          "{} marked a tensor as dirty that is not both an input and an output", function.name);
    check_writable(t);
  }
  for (const Tensor& t : results) {
    const bool has_gradient = t.defined() && !is_integral(t.dtype()) && !is_among(non_differentiable, t);
    node->results.push_back(t.defined() ? outline(t) : t);
    node->outputs.push_back(has_gradient ? node->results.back() : Tensor());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const Edge edge{node->outputs[i].defined() ? node : nullptr, i};
    if (edge.node && is_among(dirty, results[i]))
      rebase(results[i], edge);
    else
      results[i] = with_history(results[i], edge);
  }
  for (const Tensor& t : to_save) {
    const std::optional<size_t> output = position_in(returned, t);
    const bool is_unchanged_input = is_among(inputs, t) && !is_among(dirty, t);
    if (output && !is_unchanged_input && node->outputs[*output].defined())
      node->saved.push_back(SavedTensor::output(t, *output));
    else
      node->saved.emplace_back(t);
  }
  return results;
}

TensorList record_custom(const CustomFunction& function, const TensorList& inputs) {
  const auto backward = std::make_shared<CustomFunction::Rule>();
  const bool records = dispatch_state().grad_enabled;
  const auto forward = [&](const FunctionContext& context, const TensorList& given) {
    TensorList outputs = function.forward(given);
    if (!records || !is_tracked(given)) return outputs;
    CustomFunction::Context told = function.setup(given, outputs);
    context.save_for_backward(told.saved);
    context.mark_dirty(told.dirty);
    context.mark_non_differentiable(told.non_differentiable);
    context.set_materialize_grads(told.materializes_grads);
    *backward = std::move(told.backward);
    return outputs;
  };
  const auto run_backward = [backward](const FunctionContext& context, const TensorList& grads) {
    return (*backward)(context.saved_tensors(), grads);
  };
  return record_function({function.name, forward, run_backward}, inputs);
}

ForwardWithContext with_context(const autograd::Function& function) {
  return [&function](const TensorList& inputs) {
    // Runs a rule of the function with a context that has these saved tensors.
    const auto as_rule = [&](const auto& rule) -> CustomFunction::Rule {
      if (!rule) return {};
      return [function, rule, count = inputs.size()](const TensorList& saved, const TensorList& vectors) {
        FunctionBackward node(function);
        node.inputs.resize(count);
        node.given = saved;
        return rule(FunctionContext(node), vectors);
      };
    };
    FunctionBackward node(function);
    node.inputs.resize(inputs.size());
    node.given.emplace();
    TensorList outputs = function.forward(FunctionContext(node), inputs);
    return std::pair(
        std::move(outputs),
        CustomFunction::Context{node.to_save, node.to_save, node.dirty, node.non_differentiable,
                                node.materializes_grads, as_rule(function.backward), as_rule(function.jvp)});
  };
}

}  // namespace taper::detail
