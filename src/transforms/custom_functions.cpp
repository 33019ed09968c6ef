#include "transforms/custom_functions.h"

#include "transforms/transform.h"

namespace taper::detail {

TensorList apply_custom(const CustomFunction& function, const TensorList& inputs) {
  TensorList given;
  for (const Tensor& t : inputs) given.push_back(settled(t));
  Transform* transform = dispatch_state().transform;
  return transform ? transform->apply(function, given) : record_custom(function, given);
}

TensorList apply_with_context(const std::string& name, const ForwardWithContext& forward,
                              CustomFunction::Batching batching, const TensorList& inputs) {
  // What the forward was given, returned and told its context, below all transforms.
  TensorList first_inputs;
  TensorList first_outputs;
  CustomFunction::Context first;
  size_t visible = 0;

  const auto run = [&](const TensorList& given) {
    first_inputs = given;
    std::tie(first_outputs, first) = forward(given);
    visible = first_outputs.size();
    for (const Tensor& t : first.saved) {
      if (!t.defined() || position_in(given, t) || position_in(first_outputs, t)) continue;
      first_outputs.push_back(t);
      first.non_differentiable.push_back(t);
    }
    return first_outputs;
  };
  const auto setup = [&](const TensorList& given, const TensorList& outputs) {
    CustomFunction::Context context = first;
    const auto translate = [&](TensorList& tensors, bool prefers_output) {
      for (Tensor& t : tensors) {
        const std::optional<size_t> input = position_in(first_inputs, t);
        const std::optional<size_t> output = position_in(first_outputs, t);
        if (output && (prefers_output || !input))
          t = outputs[*output];
        else if (input)
          t = given[*input];
      }
    };
    translate(context.saved, false);
    translate(context.saved_for_forward, false);
    translate(context.dirty, false);
    translate(context.non_differentiable, true);
    context.backward = [backward = first.backward, visible](const TensorList& saved, TensorList grads) {
      grads.resize(visible);
      return backward(saved, grads);
    };
    if (!first.jvp) return context;
    context.jvp = [jvp = first.jvp, hidden = outputs.size() - visible](const TensorList& saved,
                                                                       const TensorList& tangents) {
      TensorList results = jvp(saved, tangents);
      results.resize(results.size() + hidden);
      return results;
    };
    return context;
  };
  TensorList outputs = apply_custom({name, run, setup, batching}, inputs);
  outputs.resize(visible);
  return outputs;
}

}  // namespace taper::detail
