// Custom functions.
#include <taper/autograd.h>
#include <taper/ops.h>

#include "autograd/saved.h"

namespace taper::detail {

class FunctionBackward : public Backward {
 public:
  explicit FunctionBackward(const autograd::Function& function)
      : name_(function.name), backward_(function.backward) {}

  TensorList apply(TensorList grads, const std::vector<bool>& /*needs*/,
                   const std::shared_ptr<Backward>& /*self*/) override {
    for (size_t i = 0; materializes && i < grads.size(); ++i) {
      if (!grads[i].defined() && results[i].defined())
        grads[i] = zeros(results[i].shape(), results[i].dtype());
    }
    TensorList found = backward_(autograd::FunctionContext(*this), grads);
    check(found.size() == inputs.size(), "the backward of {} returned {} gradients for {} inputs", name_,
          found.size(), inputs.size());
    return found;
  }

  void release() override {
    released = released || !saved.empty();
    saved.clear();
  }

  std::string name() const override { return name_; }

  std::weak_ptr<Backward> self;
  TensorList to_save, dirty, constant;  // Only until forward has returned.
  TensorList results;                   // Without data.
  std::vector<Saved> saved;
  bool materializes = true, released = false;

 private:
  std::string name_;
  std::function<TensorList(const autograd::FunctionContext&, const TensorList&)> backward_;
};

}  // namespace taper::detail

namespace taper::autograd {

using namespace detail;

void FunctionContext::save_for_backward(const TensorList& tensors) const { node_.to_save = tensors; }
void FunctionContext::mark_dirty(const TensorList& inputs) const { node_.dirty = inputs; }
void FunctionContext::mark_non_differentiable(const TensorList& outputs) const { node_.constant = outputs; }
void FunctionContext::set_materialize_grads(bool materialize) const { node_.materializes = materialize; }

bool FunctionContext::needs_input_grad(size_t index) const {
  check_index(index < node_.inputs.size(), "{} has no input {}", node_.name(), index);
  return node_.inputs[index].node != nullptr;
}

TensorList FunctionContext::saved_tensors() const {
  check_not_released(node_.released, node_);
  TensorList tensors;
  for (const Saved& saved : node_.saved) tensors.push_back(saved.unpack(node_.self.lock()));
  return tensors;
}

TensorList Function::operator()(const TensorList& inputs) const {
  const Eagerly eagerly;
  const bool records = dispatch_state().grad_enabled && is_tracked(inputs);
  std::vector<Edge> edges;
  for (const Tensor& t : inputs) edges.push_back(records ? edge_of(t) : Edge());
  const auto step = make_step<FunctionBackward>(*this);
  step->self = step;
  step->inputs = std::move(edges);
  TensorList results = (NoGrad(), forward(FunctionContext(*step), inputs));
  if (!records) return results;

  const TensorList to_save = std::move(step->to_save);
  const TensorList dirty = std::move(step->dirty);
  const TensorList constant = std::move(step->constant);
  const TensorList returned = results;
  const auto place = [](const TensorList& list, const Tensor& t) -> size_t {
    return std::ranges::find_if(
               list, [&](const Tensor& x) { return x.defined() && t.defined() && is_same(x, t); }) -
           list.begin();
  };
  for (const Tensor& t : dirty) {
    check(place(inputs, t) < inputs.size() && place(results, t) < results.size(),
          "{} marked a tensor as dirty that is not both an input and an output", name);
    check_writable(t);
  }
  for (const Tensor& t : results) {
    const bool has_gradient = t.defined() && !is_integral(t.dtype()) && place(constant, t) == constant.size();
    step->results.push_back(t.defined() ? outline(t) : t);
    step->outputs.push_back(has_gradient ? step->results.back() : Tensor());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const Edge edge{step->outputs[i].defined() ? step : nullptr, i};
    if (edge.node && place(dirty, results[i]) < dirty.size())
      rebase(results[i], edge);
    else
      results[i] = with_history(results[i], edge);
  }
  for (const Tensor& t : to_save) {
    const size_t i = place(returned, t);
    const bool is_input = place(inputs, t) < inputs.size() && place(dirty, t) == dirty.size();
    step->saved.push_back(i < returned.size() && !is_input && step->outputs[i].defined() ? Saved::output(t, i)
                                                                                         : Saved(t));
  }
  return results;
}

}  // namespace taper::autograd
