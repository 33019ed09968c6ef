// The arithmetic of AdaptiveLogSoftmaxWithLoss, which the layers of C++ and of Python share.
#pragma once

#include <taper/tensor.h>

#include <array>
#include <functional>
#include <utility>
#include <vector>

namespace taper::detail {

// The classes are cut into a shortlist and clusters. The head scores each class of the shortlist and each
// cluster, and a cluster's tail scores its classes.
struct AdaptiveSoftmax {
  // Returns the log probability of each target, and their negated mean. Only the targets' tails are run.
  std::array<Tensor, 2> loss(const Tensor& input, const Tensor& target) const;
  // Returns the log probabilities of all classes.
  Tensor log_prob(const Tensor& input) const;
  // Returns the likeliest classes. The tails are run only for the rows where the head prefers a cluster.
  Tensor predict(const Tensor& input) const;

  // Where the shortlist and each cluster end. The last is the number of classes.
  std::vector<int64_t> ends;
  std::function<Tensor(const Tensor&)> head;
  std::function<Tensor(int64_t cluster, const Tensor&)> tail;
};

// Checks the layer's arguments, and returns the hidden features and the classes of each cluster's tail.
std::vector<std::pair<int64_t, int64_t>> adaptive_tail_sizes(int64_t in_features, int64_t n_classes,
                                                             const std::vector<int64_t>& cutoffs,
                                                             double div_value);

}  // namespace taper::detail
