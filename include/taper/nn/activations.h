// Activation layers.
#pragma once

#include <taper/nn/layer.h>

namespace taper::nn {

struct InPlaceOptions {
  bool inplace = false;

  void declare_(detail::ArgumentBinder& binder) { binder.optional("inplace", &inplace); }
};

struct ReLU : Layer<ReLU, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "ReLU";
  Tensor forward(const Tensor& input) const;
};

struct ReLU6 : Layer<ReLU6, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "ReLU6";
  Tensor forward(const Tensor& input) const;
};

struct SELU : Layer<SELU, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "SELU";
  Tensor forward(const Tensor& input) const;
};

struct SiLU : Layer<SiLU, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "SiLU";
  Tensor forward(const Tensor& input) const;
};

struct Mish : Layer<Mish, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Mish";
  Tensor forward(const Tensor& input) const;
};

struct Hardsigmoid : Layer<Hardsigmoid, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Hardsigmoid";
  Tensor forward(const Tensor& input) const;
};

struct Hardswish : Layer<Hardswish, InPlaceOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Hardswish";
  Tensor forward(const Tensor& input) const;
};

struct Sigmoid : Layer<Sigmoid> {
  using Layer::Layer;
  static constexpr const char* kName = "Sigmoid";
  Tensor forward(const Tensor& input) const;
};

struct LogSigmoid : Layer<LogSigmoid> {
  using Layer::Layer;
  static constexpr const char* kName = "LogSigmoid";
  Tensor forward(const Tensor& input) const;
};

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

struct ELU : Layer<ELU, ELUOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "ELU";
  Tensor forward(const Tensor& input) const;
};

struct CELU : Layer<CELU, ELUOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "CELU";
  Tensor forward(const Tensor& input) const;
};

struct GELUOptions {
  std::string approximate = "none";  // Or "tanh".

  void declare_(detail::ArgumentBinder& binder) { binder.optional("approximate", &approximate); }
};

struct GELU : Layer<GELU, GELUOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "GELU";
  Tensor forward(const Tensor& input) const;
};

struct GLUOptions {
  int64_t dim = -1;

  void declare_(detail::ArgumentBinder& binder) { binder.optional("dim", &dim); }
};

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

struct Softplus : Layer<Softplus, SoftplusOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Softplus";
  Tensor forward(const Tensor& input) const;
};

struct SoftmaxOptions {
  int64_t dim = 0;

  void declare_(detail::ArgumentBinder& binder) { binder.required("dim", &dim); }
};

struct Softmax : Layer<Softmax, SoftmaxOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Softmax";
  Tensor forward(const Tensor& input) const;
};

struct LogSoftmax : Layer<LogSoftmax, SoftmaxOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "LogSoftmax";
  Tensor forward(const Tensor& input) const;
};

}  // namespace taper::nn
