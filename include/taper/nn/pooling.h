// Pooling layers. In their options, a single size stands for every spatial dimension.
#pragma once

#include <taper/nn/layer.h>

namespace taper::nn {

struct MaxPoolOptions {
  Shape kernel_size = {};
  Shape stride = {};  // By default, the kernel size.
  Shape padding = 0;
  Shape dilation = 1;
  bool return_indices = false;
  bool ceil_mode = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("kernel_size", &kernel_size)
        .optional("stride", &stride)
        .optional("padding", &padding)
        .optional("dilation", &dilation)
        .optional("return_indices", &return_indices)
        .optional("ceil_mode", &ceil_mode);
  }
};

// The results are the maxima and, with `return_indices`, their indices.
template <int kDims>
struct MaxPoolNd : Layer<MaxPoolNd<kDims>, MaxPoolOptions> {
  using Layer<MaxPoolNd<kDims>, MaxPoolOptions>::Layer;
  static constexpr const char* kName = detail::name_for_dims(kDims, {"MaxPool1d", "MaxPool2d", "MaxPool3d"});
  TensorList forward(const Tensor& input) const;
};

// These take the maximum of each window. With `return_indices`, call() also gives the maxima's indices.
using MaxPool1d = MaxPoolNd<1>;
using MaxPool2d = MaxPoolNd<2>;
using MaxPool3d = MaxPoolNd<3>;

struct AvgPoolOptions {
  Shape kernel_size = {};
  Shape stride = {};  // By default, the kernel size.
  Shape padding = 0;
  bool ceil_mode = false;
  bool count_include_pad = true;
  std::optional<int64_t> divisor_override = {};  // AvgPool1d does not take it.

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("kernel_size", &kernel_size)
        .optional("stride", &stride)
        .optional("padding", &padding)
        .optional("ceil_mode", &ceil_mode)
        .optional("count_include_pad", &count_include_pad)
        .optional("divisor_override", &divisor_override);
  }
};

template <int kDims>
struct AvgPoolNd : Layer<AvgPoolNd<kDims>, AvgPoolOptions> {
  using Layer<AvgPoolNd<kDims>, AvgPoolOptions>::Layer;
  static constexpr const char* kName = detail::name_for_dims(kDims, {"AvgPool1d", "AvgPool2d", "AvgPool3d"});
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

// These take the mean of each window.
using AvgPool1d = AvgPoolNd<1>;
using AvgPool2d = AvgPoolNd<2>;
using AvgPool3d = AvgPoolNd<3>;

struct AdaptiveAvgPoolOptions {
  Shape output_size = {};

  void declare_(detail::ArgumentBinder& binder) { binder.required("output_size", &output_size); }
};

template <int kDims>
struct AdaptiveAvgPoolNd : Layer<AdaptiveAvgPoolNd<kDims>, AdaptiveAvgPoolOptions> {
  using Layer<AdaptiveAvgPoolNd<kDims>, AdaptiveAvgPoolOptions>::Layer;
  static constexpr const char* kName =
      detail::name_for_dims(kDims, {"AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d"});
  Tensor forward(const Tensor& input) const;
};

// These take the means of windows that are sized to give `output_size`.
using AdaptiveAvgPool1d = AdaptiveAvgPoolNd<1>;
using AdaptiveAvgPool2d = AdaptiveAvgPoolNd<2>;
using AdaptiveAvgPool3d = AdaptiveAvgPoolNd<3>;

struct AdaptiveMaxPoolOptions {
  Shape output_size = {};
  bool return_indices = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("output_size", &output_size).optional("return_indices", &return_indices);
  }
};

// The results are the maxima and, with `return_indices`, their indices.
template <int kDims>
struct AdaptiveMaxPoolNd : Layer<AdaptiveMaxPoolNd<kDims>, AdaptiveMaxPoolOptions> {
  using Layer<AdaptiveMaxPoolNd<kDims>, AdaptiveMaxPoolOptions>::Layer;
  static constexpr const char* kName =
      detail::name_for_dims(kDims, {"AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AdaptiveMaxPool3d"});
  TensorList forward(const Tensor& input) const;
};

// These take the maxima of windows that are sized to give `output_size`.
using AdaptiveMaxPool1d = AdaptiveMaxPoolNd<1>;
using AdaptiveMaxPool2d = AdaptiveMaxPoolNd<2>;
using AdaptiveMaxPool3d = AdaptiveMaxPoolNd<3>;

}  // namespace taper::nn
