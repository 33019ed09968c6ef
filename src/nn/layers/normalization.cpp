#include <taper/nn.h>
#include <taper/ops.h>

#include "nn/module.h"

namespace taper::nn {
namespace {

using namespace detail;

void add_filled_parameter(const Module& layer, const std::string& name, const Shape& shape, double value,
                          const Placement& placement, bool present) {
  const Tensor parameter = add_parameter(layer, name, shape, placement, present);
  if (present) init::constant_(parameter, value);
}

void add_scale_and_shift(const Module& layer, const Shape& shape, bool affine, bool has_bias,
                         const Placement& placement) {
  add_filled_parameter(layer, "weight", shape, 1, placement, affine);
  add_filled_parameter(layer, "bias", shape, 0, placement, affine && has_bias);
}

// Batch norm and instance norm have the same parameters and buffers.
template <class Options>
void build_channel_norm(const Module& layer, const Options& options, const Placement& placement) {
  const Shape shape{options.num_features};
  add_scale_and_shift(layer, shape, options.affine, options.bias, placement);
  const bool tracks = options.track_running_stats;
  layer.register_buffer("running_mean", tracks ? empty_for(placement, shape).fill_(0) : Tensor());
  layer.register_buffer("running_var", tracks ? empty_for(placement, shape).fill_(1) : Tensor());
  const Placement counter{placement.device, DType::int64};
  layer.register_buffer("num_batches_tracked", tracks ? empty_for(counter, {}).fill_(0) : Tensor());
}

// The running statistics as one call uses them.
struct RunningStatistics {
  RunningStatistics(const Tensor& running_mean, const Tensor& running_var, bool tracks, bool training)
      : uses_input_statistics(training || !running_mean.defined()) {
    if (training && !(tracks && running_mean.defined())) return;
    mean = running_mean;
    variance = running_var;
  }

  bool uses_input_statistics;
  // These are undefined if the call neither reads nor updates them.
  Tensor mean;
  Tensor variance;
};

void check_has_variance(bool has_variance, const char* layer, const Tensor& input) {
  check(has_variance, "{} needs more than one value for each channel in training, but the shape is {}", layer,
        input.shape());
}

void check_probability(double p) { check(p >= 0 && p <= 1, "a probability must be from 0 to 1, not {}", p); }

}  // namespace

void LayerNorm::build_(const Placement& placement) const {
  add_scale_and_shift(*this, options().normalized_shape, options().elementwise_affine, options().bias,
                      placement);
}

Tensor LayerNorm::forward(const Tensor& input) const {
  return layer_norm(input, options().normalized_shape, weight(), bias(), options().eps);
}

void RMSNorm::build_(const Placement& placement) const {
  add_filled_parameter(*this, "weight", options().normalized_shape, 1, placement,
                       options().elementwise_affine);
}

Tensor RMSNorm::forward(const Tensor& input) const {
  return rms_norm(input, options().normalized_shape, weight(), options().eps);
}

void GroupNorm::build_(const Placement& placement) const {
  const int64_t groups = options().num_groups;
  const int64_t channels = options().num_channels;
  check(groups > 0 && channels % groups == 0, "{} channels cannot form {} groups", channels, groups);
  add_scale_and_shift(*this, {channels}, options().affine, options().bias, placement);
}

Tensor GroupNorm::forward(const Tensor& input) const {
  return group_norm(input, options().num_groups, weight(), bias(), options().eps);
}

template <int kDims>
void BatchNormNd<kDims>::build_(const Placement& placement) const {
  build_channel_norm(*this, this->options(), placement);
}

template <int kDims>
Tensor BatchNormNd<kDims>::forward(const Tensor& input) const {
  const BatchNormOptions& options = this->options();
  // BatchNorm1d also takes [batch, channels].
  check(input.dim() == kDims + 2 || (kDims == 1 && input.dim() == 2), "{} cannot take an input of shape {}",
        kName, input.shape());
  const RunningStatistics running(this->own_tensor_("running_mean"), this->own_tensor_("running_var"),
                                  options.track_running_stats, this->training());
  if (running.uses_input_statistics) check_has_variance(input.numel() != input.size(1), kName, input);
  double momentum = options.momentum.value_or(0);
  const Tensor counter = this->own_tensor_("num_batches_tracked");
  if (this->training() && running.mean.defined() && counter.defined()) {
    counter.add_(1);
    if (!options.momentum) momentum = 1 / counter.item<double>();
  }
  return batch_norm(input, this->weight(), this->bias(), running.mean, running.variance,
                    running.uses_input_statistics, momentum, options.eps, false);
}

template <int kDims>
void InstanceNormNd<kDims>::build_(const Placement& placement) const {
  build_channel_norm(*this, this->options(), placement);
}

template <int kDims>
Tensor InstanceNormNd<kDims>::forward(const Tensor& input) const {
  const InstanceNormOptions& options = this->options();
  const bool is_batched = input.dim() == kDims + 2;
  check(is_batched || input.dim() == kDims + 1, "{} cannot take an input of shape {}", kName, input.shape());
  const Tensor batch = is_batched ? input : input.unsqueeze(0);
  const RunningStatistics running(this->own_tensor_("running_mean"), this->own_tensor_("running_var"),
                                  options.track_running_stats, this->training());
  if (running.uses_input_statistics)
    check_has_variance(batch.numel() != batch.size(0) * batch.size(1), kName, input);
  const Tensor result =
      instance_norm(batch, this->weight(), this->bias(), running.mean, running.variance,
                    running.uses_input_statistics, options.momentum.value_or(0), options.eps, false);
  return is_batched ? result : result.squeeze(0);
}

void Dropout::build_(const Placement& /*placement*/) const { check_probability(options().p); }

Tensor Dropout::forward(const Tensor& input) const {
  const auto& [p, inplace] = options();
  return inplace ? dropout_(input, p, training()) : dropout(input, p, training());
}

template <int kDims>
void DropoutNd<kDims>::build_(const Placement& /*placement*/) const {
  check_probability(this->options().p);
}

template <int kDims>
Tensor DropoutNd<kDims>::forward(const Tensor& input) const {
  const auto& [p, inplace] = this->options();
  // As in PyTorch, Dropout2d takes the first of three dimensions to be the batch.
  const bool is_batched = kDims == 2 || input.dim() != kDims + 1;
  const Tensor batch = is_batched ? input : input.unsqueeze(0);
  const Tensor result =
      inplace ? feature_dropout_(batch, p, this->training()) : feature_dropout(batch, p, this->training());
  return is_batched ? result : result.squeeze(0);
}

void AlphaDropout::build_(const Placement& /*placement*/) const { check_probability(options().p); }

Tensor AlphaDropout::forward(const Tensor& input) const {
  const auto& [p, inplace] = options();
  return inplace ? alpha_dropout_(input, p, training()) : alpha_dropout(input, p, training());
}

template struct BatchNormNd<1>;
template struct BatchNormNd<2>;
template struct BatchNormNd<3>;
template struct InstanceNormNd<1>;
template struct InstanceNormNd<2>;
template struct InstanceNormNd<3>;
template struct DropoutNd<1>;
template struct DropoutNd<2>;
template struct DropoutNd<3>;

}  // namespace taper::nn
