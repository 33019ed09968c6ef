// Activation layers.
#pragma once

#include <taper/nn/layer.h>

namespace taper::nn {

struct InPlaceOptions {
  bool inplace = false;

  void declare_(detail::ArgumentBinder& binder) { binder.optional("inplace", &inplace); }
};

// Computes max(x, 0).
struct ReLU : Layer<ReLU, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "ReLU";
  Tensor forward(const Tensor& input) const;
};

// Clamps to the range from 0 to 6.
struct ReLU6 : Layer<ReLU6, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "ReLU6";
  Tensor forward(const Tensor& input) const;
};

// The scaled exponential linear unit.
struct SELU : Layer<SELU, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "SELU";
  Tensor forward(const Tensor& input) const;
};

// Computes x * sigmoid(x).
struct SiLU : Layer<SiLU, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "SiLU";
  Tensor forward(const Tensor& input) const;
};

// Computes x * tanh(softplus(x)).
struct Mish : Layer<Mish, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Mish";
  Tensor forward(const Tensor& input) const;
};

// Computes relu6(x + 3) / 6.
struct Hardsigmoid : Layer<Hardsigmoid, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Hardsigmoid";
  Tensor forward(const Tensor& input) const;
};

// Computes x * hardsigmoid(x).
struct Hardswish : Layer<Hardswish, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Hardswish";
  Tensor forward(const Tensor& input) const;
};

// Computes 1 / (1 + exp(-x)).
struct Sigmoid : Layer<Sigmoid> {
  using Layer::Layer;
  static constexpr const char* kName = "Sigmoid";
  Tensor forward(const Tensor& input) const;
};

// Computes log(sigmoid(x)).
struct LogSigmoid : Layer<LogSigmoid> {
  using Layer::Layer;
  static constexpr const char* kName = "LogSigmoid";
  Tensor forward(const Tensor& input) const;
};

// The hyperbolic tangent.
struct Tanh : Layer<Tanh> {
  using Layer::Layer;
  static constexpr const char* kName = "Tanh";
  Tensor forward(const Tensor& input) const;
};

struct LeakyReLUOptions {
  double negative_slope = 0.01;
  bool inplace = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("negative_slope", &negative_slope).optional("inplace", &inplace);
  }
};

// Multiplies negative values by `negative_slope`.
struct LeakyReLU : Layer<LeakyReLU, LeakyReLUOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "LeakyReLU";
  Tensor forward(const Tensor& input) const;
};

struct PReLUOptions {
  int64_t num_parameters = 1;
  double init = 0.25;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("num_parameters", &num_parameters).optional("init", &init);
  }
};

// Multiplies negative values by a learned slope: one for all channels, or one for each.
struct PReLU : Layer<PReLU, PReLUOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "PReLU";
  Tensor weight() const { return own_tensor_("weight"); }
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

struct ELUOptions {
  double alpha = 1;
  bool inplace = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("alpha", &alpha).optional("inplace", &inplace);
  }
};

// Maps a negative x to alpha * (exp(x) - 1).
struct ELU : Layer<ELU, ELUOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "ELU";
  Tensor forward(const Tensor& input) const;
};

// Maps a negative x to alpha * (exp(x / alpha) - 1).
struct CELU : Layer<CELU, ELUOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "CELU";
  Tensor forward(const Tensor& input) const;
};

struct GELUOptions {
  std::string approximate = "none";  // Or "tanh".

  void declare_(detail::ArgumentBinder& binder) { binder.optional("approximate", &approximate); }
};

// Multiplies x by the normal distribution function of x.
struct GELU : Layer<GELU, GELUOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "GELU";
  Tensor forward(const Tensor& input) const;
};

struct GLUOptions {
  int64_t dim = -1;

  void declare_(detail::ArgumentBinder& binder) { binder.optional("dim", &dim); }
};

// Splits a dimension into halves a and b, and computes a * sigmoid(b).
struct GLU : Layer<GLU, GLUOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "GLU";
  Tensor forward(const Tensor& input) const;
};

struct HardtanhOptions {
  double min_val = -1;
  double max_val = 1;
  bool inplace = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("min_val", &min_val).optional("max_val", &max_val).optional("inplace", &inplace);
  }
};

// Clamps to the range from `min_val` to `max_val`.
struct Hardtanh : Layer<Hardtanh, HardtanhOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Hardtanh";
  Tensor forward(const Tensor& input) const;
};

struct SoftplusOptions {
  double beta = 1;
  double threshold = 20;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("beta", &beta).optional("threshold", &threshold);
  }
};

// Computes log(1 + exp(beta * x)) / beta.
struct Softplus : Layer<Softplus, SoftplusOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Softplus";
  Tensor forward(const Tensor& input) const;
};

struct SoftmaxOptions {
  int64_t dim = 0;

  void declare_(detail::ArgumentBinder& binder) { binder.required("dim", &dim); }
};

// Turns the values along `dim` into probabilities.
struct Softmax : Layer<Softmax, SoftmaxOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Softmax";
  Tensor forward(const Tensor& input) const;
};

// Turns the values along `dim` into log probabilities.
struct LogSoftmax : Layer<LogSoftmax, SoftmaxOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "LogSoftmax";
  Tensor forward(const Tensor& input) const;
};

}  // namespace taper::nn
