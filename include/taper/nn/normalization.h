// Normalization and dropout layers.
#pragma once

#include <taper/nn/layer.h>

namespace taper::nn {

struct LayerNormOptions {
  Shape normalized_shape = {};
  double eps = 1e-5;
  bool elementwise_affine = true;
  bool bias = true;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("normalized_shape", &normalized_shape)
        .optional("eps", &eps)
        .optional("elementwise_affine", &elementwise_affine)
        .optional("bias", &bias);
  }
};

// Normalizes the last dimensions to a mean of 0 and a variance of 1.
struct LayerNorm : AffineLayer<LayerNorm, LayerNormOptions> {
  using AffineLayer::AffineLayer;
  static constexpr const char* kName = "LayerNorm";
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

struct RMSNormOptions {
  Shape normalized_shape = {};
  std::optional<double> eps = {};  // By default, the dtype's machine epsilon.
  bool elementwise_affine = true;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("normalized_shape", &normalized_shape)
        .optional("eps", &eps)
        .optional("elementwise_affine", &elementwise_affine);
  }
};

// Divides the last dimensions by their root mean square.
struct RMSNorm : Layer<RMSNorm, RMSNormOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "RMSNorm";
  Tensor weight() const { return own_tensor_("weight"); }
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

struct GroupNormOptions {
  int64_t num_groups = 0;
  int64_t num_channels = 0;
  double eps = 1e-5;
  bool affine = true;
  bool bias = true;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("num_groups", &num_groups)
        .required("num_channels", &num_channels)
        .optional("eps", &eps)
        .optional("affine", &affine)
        .optional("bias", &bias);
  }
};

// Normalizes each group of channels in each example.
struct GroupNorm : AffineLayer<GroupNorm, GroupNormOptions> {
  using AffineLayer::AffineLayer;
  static constexpr const char* kName = "GroupNorm";
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

struct BatchNormOptions {
  int64_t num_features = 0;
  double eps = 1e-5;
  std::optional<double> momentum = 0.1;  // With none, the running statistics are a plain average.
  bool affine = true;
  bool track_running_stats = true;
  bool bias = true;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("num_features", &num_features)
        .optional("eps", &eps)
        .optional("momentum", &momentum)
        .optional("affine", &affine)
        .optional("track_running_stats", &track_running_stats)
        .optional("bias", &bias);
  }
};

template <int kDims>
struct BatchNormNd : AffineLayer<BatchNormNd<kDims>, BatchNormOptions> {
  using AffineLayer<BatchNormNd<kDims>, BatchNormOptions>::AffineLayer;
  static constexpr const char* kName =
      detail::name_for_dims(kDims, {"BatchNorm1d", "BatchNorm2d", "BatchNorm3d"});
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

// These normalize each channel over the batch, or in eval mode by its running statistics.
using BatchNorm1d = BatchNormNd<1>;
using BatchNorm2d = BatchNormNd<2>;
using BatchNorm3d = BatchNormNd<3>;

struct InstanceNormOptions {
  int64_t num_features = 0;
  double eps = 1e-5;
  std::optional<double> momentum = 0.1;
  bool affine = false;
  bool track_running_stats = false;
  bool bias = true;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("num_features", &num_features)
        .optional("eps", &eps)
        .optional("momentum", &momentum)
        .optional("affine", &affine)
        .optional("track_running_stats", &track_running_stats)
        .optional("bias", &bias);
  }
};

template <int kDims>
struct InstanceNormNd : AffineLayer<InstanceNormNd<kDims>, InstanceNormOptions> {
  using AffineLayer<InstanceNormNd<kDims>, InstanceNormOptions>::AffineLayer;
  static constexpr const char* kName =
      detail::name_for_dims(kDims, {"InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"});
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

// These normalize each channel of each example.
using InstanceNorm1d = InstanceNormNd<1>;
using InstanceNorm2d = InstanceNormNd<2>;
using InstanceNorm3d = InstanceNormNd<3>;

struct DropoutOptions {
  double p = 0.5;
  bool inplace = false;

  void declare_(detail::ArgumentBinder& binder) { binder.optional("p", &p).optional("inplace", &inplace); }
};

// In training mode, sets each element to 0 with probability `p`, and scales up the others.
struct Dropout : Layer<Dropout, DropoutOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Dropout";
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

template <int kDims>
struct DropoutNd : Layer<DropoutNd<kDims>, DropoutOptions> {
  using Layer<DropoutNd<kDims>, DropoutOptions>::Layer;
  static constexpr const char* kName = detail::name_for_dims(kDims, {"Dropout1d", "Dropout2d", "Dropout3d"});
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

// These are dropout of whole channels.
using Dropout1d = DropoutNd<1>;
using Dropout2d = DropoutNd<2>;
using Dropout3d = DropoutNd<3>;

// Dropout that keeps the mean and variance of SELU's results.
struct AlphaDropout : Layer<AlphaDropout, DropoutOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "AlphaDropout";
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

}  // namespace taper::nn
