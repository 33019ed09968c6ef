#include "nn/adaptive_softmax.h"

#include <taper/ops.h>

#include <cmath>

#include "base/check.h"

namespace taper::detail {
namespace {

Tensor log_prob_of_all(const AdaptiveSoftmax& layer, const Tensor& input, const Tensor& head_scores) {
  const Tensor head = log_softmax(head_scores, -1);
  TensorList parts{head.narrow(-1, 0, layer.ends[0])};
  for (int64_t i = 0; i + 1 < std::ssize(layer.ends); ++i)
    parts.push_back(log_softmax(layer.tail(i, input), -1) + head.narrow(-1, layer.ends[0] + i, 1));
  return cat(parts, -1);
}

// Returns the log probability of one class for each row of scores.
Tensor log_prob_at(const Tensor& scores, const Tensor& classes) {
  return log_softmax(scores, 1).gather(1, classes.unsqueeze(1)).squeeze(1);
}

}  // namespace

std::array<Tensor, 2> AdaptiveSoftmax::loss(const Tensor& input, const Tensor& target) const {
  check(target.dim() <= 1 && input.dim() == target.dim() + 1 &&
            (target.dim() == 0 || input.size(0) == target.size(0)),
        "expected an input [batch, features] with a target [batch], or both without the batch, not {} and {}",
        input.shape(), target.shape());
  if (target.dim() == 0) {
    const auto [output, mean_loss] = loss(input.unsqueeze(0), target.unsqueeze(0));
    return {output.squeeze(0), mean_loss};
  }
  if (((target < 0) | (target >= ends.back())).any().item<bool>()) {
    fail("the targets must be from 0 to {}, but range from {} to {}", ends.back() - 1,
         target.min().item<int64_t>(), target.max().item<int64_t>());
  }
  Tensor in_head = target;
  Tensor output = input.new_zeros({target.size(0)});
  for (int64_t i = 0; i + 1 < std::ssize(ends); ++i) {
    const Tensor is_in_cluster = (target >= ends[i]) & (target < ends[i + 1]);
    const Tensor rows = nonzero(is_in_cluster).squeeze(1);
    if (rows.numel() == 0) continue;
    const Tensor within =
        log_prob_at(tail(i, input.index_select(0, rows)), target.index_select(0, rows) - ends[i]);
    output = output.index_copy(0, rows, within.to(output.dtype()));
    in_head = in_head.masked_fill(is_in_cluster, ends[0] + i);
  }
  output = output + log_prob_at(head(input), in_head);
  return {output, -output.mean()};
}

Tensor AdaptiveSoftmax::log_prob(const Tensor& input) const {
  return log_prob_of_all(*this, input, head(input));
}

Tensor AdaptiveSoftmax::predict(const Tensor& input) const {
  check(input.dim() == 2, "expected an input [batch, features], not {}", input.shape());
  const Tensor scores = head(input);
  Tensor best = argmax(scores, 1);
  const Tensor rows = nonzero(best >= ends[0]).squeeze(1);
  if (rows.numel() == 0) return best;
  const Tensor all = log_prob_of_all(*this, input.index_select(0, rows), scores.index_select(0, rows));
  return best.index_copy(0, rows, argmax(all, 1));
}

std::vector<std::pair<int64_t, int64_t>> adaptive_tail_sizes(int64_t in_features, int64_t n_classes,
                                                             const std::vector<int64_t>& cutoffs,
                                                             double div_value) {
  check(!cutoffs.empty() && cutoffs[0] > 0 && cutoffs.back() < n_classes &&
            std::ranges::adjacent_find(cutoffs, std::greater_equal()) == cutoffs.end(),
        "the cutoffs must be increasing numbers from 1 to {}, not {}", n_classes - 1, Shape(cutoffs));
  check(div_value > 0, "div_value must be positive, not {}", div_value);
  std::vector<std::pair<int64_t, int64_t>> sizes;
  for (size_t i = 0; i < cutoffs.size(); ++i) {
    const double hidden = std::floor(static_cast<double>(in_features) / std::pow(div_value, i + 1));
    check(hidden < 1e18, "div_value {} gives a cluster too many features", div_value);
    sizes.emplace_back(hidden, (i + 1 < cutoffs.size() ? cutoffs[i + 1] : n_classes) - cutoffs[i]);
  }
  return sizes;
}

}  // namespace taper::detail
