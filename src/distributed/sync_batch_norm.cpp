// Batch normalization over the batches of several ranks. It is written in operators, over a sum across the
// ranks that has a gradient, so its derivatives of every order follow.
#include <taper/autograd.h>
#include <taper/data_parallel.h>
#include <taper/ops.h>

#include "distributed/collectives/collectives.h"
#include "distributed/collectives/operands.h"

namespace taper::distributed {
namespace {

using namespace detail;
using namespace detail::cluster;

// Each rank's loss depends on the sum, so the gradient of a term is the sum of the ranks' gradients.
Tensor sum_over_ranks(const Tensor& term, const ProcessGroup& group, const Site& site, const char* purpose) {
  const autograd::Function sum{
    "SyncBatchNorm",
    [&](const autograd::FunctionContext&, const TensorList& inputs) {
      const Tensor total = inputs[0].clone();
      all_reduce_for(purpose, total, ReduceOp::sum, {group}, site);
      return TensorList{total};
    },
    [group, site](const autograd::FunctionContext&, const TensorList& grads) {
      return TensorList{sum_over_ranks(grads[0], group, site, "for a batch norm's gradient")};
    }};
  return sum({term})[0];
}

void check_per_channel(const Tensor& t, const char* name, int64_t channels) {
  check(!t.defined() || t.shape() == Shape{channels}, "the input has {} channels, but {} has shape {}",
        channels, name, t.defined() ? t.shape() : Shape());
}

}  // namespace

Tensor sync_batch_norm(const Tensor& input, const Tensor& running_mean, const Tensor& running_var,
                       const Tensor& weight, const Tensor& bias, double momentum, double eps,
                       const ProcessGroup& group, const Site& site) {
  const EagerScope eagerly;
  check(group.rank() >= 0, "this rank is not in the process group");
  check(input.dim() >= 2 && is_floating_point(input.dtype()),
        "a batch norm takes floats of two dimensions or more, not {} of shape {}", input.dtype(),
        input.shape());
  const int64_t channels = input.size(1);
  check_per_channel(running_mean, "running_mean", channels);
  check_per_channel(running_var, "running_var", channels);
  check_per_channel(weight, "weight", channels);
  check_per_channel(bias, "bias", channels);

  const Tensor x = input.dtype() == DType::float64 ? input : input.to(DType::float32);
  std::vector<int64_t> other_dims{0};
  for (int64_t d = 2; d < x.dim(); ++d) other_dims.push_back(d);
  Shape per_channel = Shape::filled(x.dim() - 1, 1);
  per_channel[0] = channels;

  // Each rank fills its own row of a table with its count, its mean and its sum of squared deviations. Unlike
  // sums of squares, these lose no digits when the mean is large.
  const int64_t count = channels == 0 ? 0 : x.numel() / channels;
  const Tensor own_mean = x.sum(other_dims) / std::max<int64_t>(count, 1);
  const Tensor centered = x - own_mean.view(per_channel);
  const Tensor row = stack({full_like(own_mean, count), own_mean, centered.square().sum(other_dims)});
  const Tensor own_table =
      constant_pad_nd(row.unsqueeze(0), {0, 0, 0, 0, group.rank(), group.size() - 1 - group.rank()});
  const TensorList columns =
      sum_over_ranks(own_table, group, site, "for a batch norm's statistics").unbind(1);
  const Tensor counts = columns[0].detach();
  const Tensor total = counts.sum(0);
  check(channels == 0 || total.min().item<double>() > 1,
        "a batch norm needs more than one value for each channel, on all ranks together");
  const Tensor mean = (counts * columns[1]).sum(0) / total;
  const Tensor deviations = (columns[2] + counts * (columns[1] - mean).square()).sum(0);
  {
    const NoGradGuard no_grad;
    if (running_mean.defined()) running_mean.copy_(running_mean * (1 - momentum) + mean * momentum);
    if (running_var.defined())
      running_var.copy_(running_var * (1 - momentum) + deviations / (total - 1) * momentum);
  }

  Tensor scale = rsqrt(deviations / total + eps);
  if (weight.defined()) scale = scale * weight;
  Tensor shift = (own_mean - mean) * scale;
  if (bias.defined()) shift = shift + bias;
  return addcmul(shift.view(per_channel), centered, scale.view(per_channel)).to(input.dtype());
}

}  // namespace taper::distributed
