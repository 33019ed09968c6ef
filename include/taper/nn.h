// Modules and layers, with PyTorch's names, arguments, initial values and state dict keys.
//
//   struct Net : nn::Module {
//     nn::Conv2d conv = register_module("conv", nn::Conv2d(3, 16, 3, nn::arg("padding", 1)));
//     Tensor forward(const Tensor& x) const { return relu(conv(x)); }
//   };
#pragma once

#include <taper/program.h>

#include <variant>

namespace taper::detail {
struct ModuleState;

template <size_t kLength>
struct Name {
  constexpr Name(const char (&name)[kLength]) { std::copy_n(name, kLength, text); }
  char text[kLength]{};
};
}  // namespace taper::detail

namespace taper::nn {

// An argument of a layer's constructor or of its call. arg() gives one a name.
struct Argument {
  template <class T>
    requires std::is_arithmetic_v<T>
  Argument(T number) : value(Scalar(number)) {}
  Argument(std::nullopt_t /*none*/) {}
  Argument(const char* text) : value(std::string(text)) {}
  Argument(std::string text) : value(std::move(text)) {}
  Argument(Shape sizes) : value(std::move(sizes)) {}
  Argument(DType dtype) : value(dtype) {}
  Argument(Tensor tensor) : value(std::move(tensor)) {}
  Argument(TensorList tensors) : value(std::move(tensors)) {}

  std::variant<std::monostate, Scalar, std::string, Shape, DType, Tensor, TensorList> value;
  std::string name;
};

inline Argument arg(std::string name, Argument argument) {
  argument.name = std::move(name);
  return argument;
}

// Copies of a Module are the same module.
class Module {
 public:
  Module();
  // As a part of a larger model.
  Module(const Program& program);
  // A function as a module without parameters.
  explicit Module(std::function<Tensor(const Tensor&)> forward);

  // A layer's first result. The arguments are those of its forward in PyTorch.
  template <class... A>
  Tensor operator()(const A&... arguments) const {
    return call({Argument(arguments)...}).at(0);
  }
  // All of its results, flattened.
  TensorList call(const std::vector<Argument>& arguments) const;
  // Makes a module of one's own callable, as a container needs it to be.
  void set_forward(std::function<TensorList(const TensorList&)> forward) const;

  // These replace whatever has that name, and return what they are given. A parameter comes to require grad.
  Tensor register_parameter(const std::string& name, const Tensor& tensor) const;
  Tensor register_buffer(const std::string& name, const Tensor& tensor, bool persistent = true) const;
  template <std::derived_from<Module> M>
  M register_module(const std::string& name, M module) const {
    add_module(name, module);
    return module;
  }
  void add_module(const std::string& name, const Module& module) const;

  // By a dotted name.
  Module get_submodule(std::string_view name) const;
  Tensor get_parameter(std::string_view name) const { return named_parameters(false).at(name); }
  Tensor get_buffer(std::string_view name) const { return named_buffers(false).at(name); }

  TensorList parameters() const;
  TensorDict named_parameters(bool remove_duplicate = true) const;
  TensorDict named_buffers(bool remove_duplicate = true) const;
  TensorDict state_dict() const;
  // Copies the values in, or on any mismatch changes nothing.
  void load_state_dict(const TensorDict& state, bool strict = true) const;

  const Module& train(bool mode = true) const;
  const Module& eval() const { return train(false); }
  bool training() const;
  const Module& requires_grad_(bool requires_grad = true) const;
  void zero_grad() const;
  // Converts the floating-point parameters and buffers in place.
  const Module& to(DType dtype) const;
  // Moves all parameters and buffers in place.
  const Module& to(Device device) const;
  // A copy with parameters and buffers of its own.
  Module clone() const;

  detail::ModuleState& state_() const { return *shared_; }

 protected:
  Module(std::string_view kind, const std::vector<Argument>& arguments);

 private:
  std::shared_ptr<detail::ModuleState> shared_;
};

// The layer that PyTorch has under that name, with the same arguments.
template <detail::Name kKind>
struct Layer : Module {
  template <class... A>
    requires(std::convertible_to<A, Argument> && ...)
  explicit Layer(const A&... arguments) : Module(kKind.text, {Argument(arguments)...}) {}
};

using Identity = Layer<"Identity">;
using Flatten = Layer<"Flatten">;
using Linear = Layer<"Linear">;
using Bilinear = Layer<"Bilinear">;
using Conv1d = Layer<"Conv1d">;
using Conv2d = Layer<"Conv2d">;
using Conv3d = Layer<"Conv3d">;
using ConvTranspose1d = Layer<"ConvTranspose1d">;
using ConvTranspose2d = Layer<"ConvTranspose2d">;
using ConvTranspose3d = Layer<"ConvTranspose3d">;
using Embedding = Layer<"Embedding">;
using LayerNorm = Layer<"LayerNorm">;
using RMSNorm = Layer<"RMSNorm">;
using GroupNorm = Layer<"GroupNorm">;
using BatchNorm1d = Layer<"BatchNorm1d">;
using BatchNorm2d = Layer<"BatchNorm2d">;
using BatchNorm3d = Layer<"BatchNorm3d">;
using InstanceNorm1d = Layer<"InstanceNorm1d">;
using InstanceNorm2d = Layer<"InstanceNorm2d">;
using InstanceNorm3d = Layer<"InstanceNorm3d">;
using Dropout = Layer<"Dropout">;
using Dropout1d = Layer<"Dropout1d">;
using Dropout2d = Layer<"Dropout2d">;
using Dropout3d = Layer<"Dropout3d">;
using AlphaDropout = Layer<"AlphaDropout">;
using MaxPool1d = Layer<"MaxPool1d">;
using MaxPool2d = Layer<"MaxPool2d">;
using MaxPool3d = Layer<"MaxPool3d">;
using AvgPool1d = Layer<"AvgPool1d">;
using AvgPool2d = Layer<"AvgPool2d">;
using AvgPool3d = Layer<"AvgPool3d">;
using AdaptiveAvgPool1d = Layer<"AdaptiveAvgPool1d">;
using AdaptiveAvgPool2d = Layer<"AdaptiveAvgPool2d">;
using AdaptiveAvgPool3d = Layer<"AdaptiveAvgPool3d">;
using AdaptiveMaxPool1d = Layer<"AdaptiveMaxPool1d">;
using AdaptiveMaxPool2d = Layer<"AdaptiveMaxPool2d">;
using AdaptiveMaxPool3d = Layer<"AdaptiveMaxPool3d">;
using PixelShuffle = Layer<"PixelShuffle">;
using ZeroPad2d = Layer<"ZeroPad2d">;
using ReflectionPad2d = Layer<"ReflectionPad2d">;
using ReplicationPad2d = Layer<"ReplicationPad2d">;
using ReLU = Layer<"ReLU">;
using ReLU6 = Layer<"ReLU6">;
using LeakyReLU = Layer<"LeakyReLU">;
using PReLU = Layer<"PReLU">;
using ELU = Layer<"ELU">;
using CELU = Layer<"CELU">;
using SELU = Layer<"SELU">;
using GELU = Layer<"GELU">;
using SiLU = Layer<"SiLU">;
using Mish = Layer<"Mish">;
using GLU = Layer<"GLU">;
using Sigmoid = Layer<"Sigmoid">;
using LogSigmoid = Layer<"LogSigmoid">;
using Tanh = Layer<"Tanh">;
using Hardtanh = Layer<"Hardtanh">;
using Hardsigmoid = Layer<"Hardsigmoid">;
using Hardswish = Layer<"Hardswish">;
using Softplus = Layer<"Softplus">;
using Softmax = Layer<"Softmax">;
using LogSoftmax = Layer<"LogSoftmax">;
using MSELoss = Layer<"MSELoss">;
using L1Loss = Layer<"L1Loss">;
using SmoothL1Loss = Layer<"SmoothL1Loss">;
using HuberLoss = Layer<"HuberLoss">;
using CrossEntropyLoss = Layer<"CrossEntropyLoss">;
using NLLLoss = Layer<"NLLLoss">;
using BCELoss = Layer<"BCELoss">;
using BCEWithLogitsLoss = Layer<"BCEWithLogitsLoss">;
using KLDivLoss = Layer<"KLDivLoss">;
using MarginRankingLoss = Layer<"MarginRankingLoss">;
using CosineEmbeddingLoss = Layer<"CosineEmbeddingLoss">;
using TripletMarginLoss = Layer<"TripletMarginLoss">;
using CosineSimilarity = Layer<"CosineSimilarity">;
using RNN = Layer<"RNN">;
using GRU = Layer<"GRU">;
using LSTM = Layer<"LSTM">;
using RNNCell = Layer<"RNNCell">;
using GRUCell = Layer<"GRUCell">;
using LSTMCell = Layer<"LSTMCell">;
using MultiheadAttention = Layer<"MultiheadAttention">;
using TransformerEncoderLayer = Layer<"TransformerEncoderLayer">;
using TransformerDecoderLayer = Layer<"TransformerDecoderLayer">;
using Transformer = Layer<"Transformer">;

// Children named by their places.
struct Sequential : Module {
  explicit Sequential(const std::vector<Module>& modules = {});
  Sequential(std::initializer_list<Module> modules) : Sequential(std::vector(modules)) {}
  void append(const Module& module) const;
  Module operator[](int64_t index) const;
  int64_t size() const;
};
using ModuleList = Sequential;

// That many copies of a layer, and then a norm if there is one.
struct TransformerEncoder : Module {
  TransformerEncoder(const Module& layer, int64_t num_layers, const std::optional<Module>& norm = {});
};
struct TransformerDecoder : Module {
  TransformerDecoder(const Module& layer, int64_t num_layers, const std::optional<Module>& norm = {});
};

// These fill a tensor without recording, and return it.
namespace init {
double calculate_gain(std::string_view nonlinearity, std::optional<double> param = {});
Tensor constant_(const Tensor& tensor, double val);
Tensor uniform_(const Tensor& tensor, double a = 0, double b = 1,
                const std::optional<Generator>& generator = {});
Tensor normal_(const Tensor& tensor, double mean = 0, double std = 1,
               const std::optional<Generator>& generator = {});
Tensor trunc_normal_(const Tensor& tensor, double mean = 0, double std = 1, double a = -2, double b = 2,
                     const std::optional<Generator>& generator = {});
Tensor xavier_uniform_(const Tensor& tensor, double gain = 1, const std::optional<Generator>& generator = {});
Tensor xavier_normal_(const Tensor& tensor, double gain = 1, const std::optional<Generator>& generator = {});
Tensor kaiming_uniform_(const Tensor& tensor, double a = 0, std::string_view mode = "fan_in",
                        std::string_view nonlinearity = "leaky_relu",
                        const std::optional<Generator>& generator = {});
Tensor kaiming_normal_(const Tensor& tensor, double a = 0, std::string_view mode = "fan_in",
                       std::string_view nonlinearity = "leaky_relu",
                       const std::optional<Generator>& generator = {});
Tensor orthogonal_(const Tensor& tensor, double gain = 1, const std::optional<Generator>& generator = {});
}  // namespace init

namespace utils {
// Scales the gradients so that their joint norm is at most `max_norm`, and returns what it was.
Tensor clip_grad_norm_(const TensorList& parameters, double max_norm, double norm_type = 2,
                       bool error_if_nonfinite = false);
void clip_grad_value_(const TensorList& parameters, double clip_value);
}  // namespace utils

}  // namespace taper::nn

namespace taper::func {
// Calls the module with those tensors in place of the parameters and buffers of those names.
TensorList functional_call(const nn::Module& module, const TensorDict& tensors, const TensorList& inputs);
}  // namespace taper::func
