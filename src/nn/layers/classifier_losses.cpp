// The losses that hold a model's last linear layers.
#include <taper/nn.h>
#include <taper/ops.h>

#include "nn/adaptive_softmax.h"
#include "nn/module.h"

namespace taper::nn {
namespace {

Linear classifier_of(int64_t in_features, int64_t out_features, bool bias, const Placement& placement) {
  return Linear({.in_features = in_features, .out_features = out_features, .bias = bias}, placement);
}

detail::AdaptiveSoftmax adaptive_softmax_of(const AdaptiveLogSoftmaxWithLoss& layer) {
  std::vector<int64_t> ends(layer.options().cutoffs.begin(), layer.options().cutoffs.end());
  ends.push_back(layer.options().n_classes);
  return {ends, [&](const Tensor& input) { return layer.get_submodule("head")(input); },
          [&](int64_t cluster, const Tensor& input) {
            return layer.get_submodule(detail::format("tail.{}", cluster))(input);
          }};
}

}  // namespace

void AdaptiveLogSoftmaxWithLoss::build_(const Placement& placement) const {
  const auto& [in_features, n_classes, cutoffs, div_value, head_bias] = options();
  const auto sizes =
      detail::adaptive_tail_sizes(in_features, n_classes, {cutoffs.begin(), cutoffs.end()}, div_value);
  add_module("head", classifier_of(in_features, cutoffs[0] + cutoffs.size(), head_bias, placement));
  const ModuleList tail = register_module("tail", ModuleList());
  for (const auto& [hidden, classes] : sizes) {
    tail.append(Sequential{classifier_of(in_features, hidden, false, placement),
                           classifier_of(hidden, classes, false, placement)});
  }
}

TensorList AdaptiveLogSoftmaxWithLoss::forward(const Tensor& input, const Tensor& target) const {
  const auto [output, loss] = adaptive_softmax_of(*this).loss(input, target);
  return {output, loss};
}

Tensor AdaptiveLogSoftmaxWithLoss::log_prob(const Tensor& input) const {
  return adaptive_softmax_of(*this).log_prob(input);
}

Tensor AdaptiveLogSoftmaxWithLoss::predict(const Tensor& input) const {
  return adaptive_softmax_of(*this).predict(input);
}

void LinearCrossEntropyLoss::build_(const Placement& placement) const {
  register_buffer("weight", options().weight);
  add_module("linear",
             classifier_of(options().in_features, options().num_classes, options().bias, placement));
}

Tensor LinearCrossEntropyLoss::forward(const Tensor& input, const Tensor& target) const {
  const Module layer = get_submodule("linear");
  const int64_t reduction = detail::reduction_code(options().reduction);
  const int64_t ignored = options().ignore_index.value_or(-100);
  // This operator holds the logits of only some classes at a time.
  if (input.dim() == 2 && target.dtype() == DType::int64 && options().label_smoothing == 0) {
    return detail::linear_cross_entropy(input, layer.get_parameter("weight"), target,
                                        options().bias ? layer.get_parameter("bias") : Tensor(),
                                        own_tensor_("weight"), reduction, ignored);
  }
  return cross_entropy_loss(layer(input), target, own_tensor_("weight"),
                            detail::reduction_code(options().reduction),
                            options().ignore_index.value_or(-100), options().label_smoothing);
}

}  // namespace taper::nn
