#include <taper/nn/losses.h>
#include <taper/ops.h>

#include "nn/module.h"

namespace taper::nn {

using detail::reduction_code;

Tensor MSELoss::forward(const Tensor& input, const Tensor& target) const {
  return mse_loss(input, target, reduction_code(options().reduction));
}

Tensor L1Loss::forward(const Tensor& input, const Tensor& target) const {
  return l1_loss(input, target, reduction_code(options().reduction));
}

Tensor SmoothL1Loss::forward(const Tensor& input, const Tensor& target) const {
  return smooth_l1_loss(input, target, reduction_code(options().reduction), options().beta);
}

Tensor HuberLoss::forward(const Tensor& input, const Tensor& target) const {
  return huber_loss(input, target, reduction_code(options().reduction), options().delta);
}

void CrossEntropyLoss::build_(const Placement& /*placement*/) const {
  register_buffer("weight", options().weight);
}

Tensor CrossEntropyLoss::forward(const Tensor& input, const Tensor& target) const {
  return cross_entropy_loss(input, target, own_tensor_("weight"), reduction_code(options().reduction),
                            options().ignore_index, options().label_smoothing);
}

void NLLLoss::build_(const Placement& /*placement*/) const { register_buffer("weight", options().weight); }

Tensor NLLLoss::forward(const Tensor& input, const Tensor& target) const {
  return nll_loss_nd(input, target, own_tensor_("weight"), reduction_code(options().reduction),
                     options().ignore_index);
}

void BCELoss::build_(const Placement& /*placement*/) const { register_buffer("weight", options().weight); }

Tensor BCELoss::forward(const Tensor& input, const Tensor& target) const {
  return binary_cross_entropy(input, target, own_tensor_("weight"), reduction_code(options().reduction));
}

void BCEWithLogitsLoss::build_(const Placement& /*placement*/) const {
  register_buffer("weight", options().weight);
  register_buffer("pos_weight", options().pos_weight);
}

Tensor BCEWithLogitsLoss::forward(const Tensor& input, const Tensor& target) const {
  return binary_cross_entropy_with_logits(input, target, own_tensor_("weight"), own_tensor_("pos_weight"),
                                          reduction_code(options().reduction));
}

Tensor KLDivLoss::forward(const Tensor& input, const Tensor& target) const {
  const auto& [reduction, log_target] = options();
  if (reduction != "batchmean") return kl_div(input, target, reduction_code(reduction), log_target);
  const int64_t batch_size = input.dim() == 0 ? 1 : input.size(0);
  return kl_div(input, target, reduction_code("sum"), log_target) / batch_size;
}

Tensor MarginRankingLoss::forward(const Tensor& input1, const Tensor& input2, const Tensor& target) const {
  return margin_ranking_loss(input1, input2, target, options().margin, reduction_code(options().reduction));
}

Tensor CosineEmbeddingLoss::forward(const Tensor& input1, const Tensor& input2, const Tensor& target) const {
  return cosine_embedding_loss(input1, input2, target, options().margin, reduction_code(options().reduction));
}

Tensor TripletMarginLoss::forward(const Tensor& anchor, const Tensor& positive,
                                  const Tensor& negative) const {
  return triplet_margin_loss(anchor, positive, negative, options().margin, options().p, options().eps,
                             options().swap, reduction_code(options().reduction));
}

Tensor CosineSimilarity::forward(const Tensor& x1, const Tensor& x2) const {
  return cosine_similarity(x1, x2, options().dim, options().eps);
}

}  // namespace taper::nn
