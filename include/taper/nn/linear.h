// Linear layers, embeddings, convolutions, and layers that only rearrange their input.
// In a convolution's options, a single size stands for every spatial dimension.
#pragma once

#include <taper/nn/layer.h>

namespace taper::nn {

// Returns its input.
struct Identity : Layer<Identity> {
  using Layer::Layer;
  static constexpr const char* kName = "Identity";
  Tensor forward(const Tensor& input) const;
};

struct FlattenOptions {
  int64_t start_dim = 1;
  int64_t end_dim = -1;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("start_dim", &start_dim).optional("end_dim", &end_dim);
  }
};

// Joins a range of dimensions into one.
struct Flatten : Layer<Flatten, FlattenOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Flatten";
  Tensor forward(const Tensor& input) const;
};

struct PixelShuffleOptions {
  int64_t upscale_factor = 0;

  void declare_(detail::ArgumentBinder& binder) { binder.required("upscale_factor", &upscale_factor); }
};

// Rearranges channels into a larger image.
struct PixelShuffle : Layer<PixelShuffle, PixelShuffleOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "PixelShuffle";
  Tensor forward(const Tensor& input) const;
};

struct PadOptions {
  Shape padding = {};  // Left, right, top and bottom, or one size for all four.

  void declare_(detail::ArgumentBinder& binder) { binder.required("padding", &padding); }
};

// Pads an image with zeros.
struct ZeroPad2d : Layer<ZeroPad2d, PadOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "ZeroPad2d";
  Tensor forward(const Tensor& input) const;
};

// Pads an image with its mirror image.
struct ReflectionPad2d : Layer<ReflectionPad2d, PadOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "ReflectionPad2d";
  Tensor forward(const Tensor& input) const;
};

// Pads an image by repeating its edges.
struct ReplicationPad2d : Layer<ReplicationPad2d, PadOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "ReplicationPad2d";
  Tensor forward(const Tensor& input) const;
};

struct LinearOptions {
  int64_t in_features = 0;
  int64_t out_features = 0;
  bool bias = true;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("in_features", &in_features)
        .required("out_features", &out_features)
        .optional("bias", &bias);
  }
};

// Computes `input @ weight.T + bias`.
struct Linear : AffineLayer<Linear, LinearOptions> {
  using AffineLayer::AffineLayer;
  static constexpr const char* kName = "Linear";
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

struct BilinearOptions {
  int64_t in1_features = 0;
  int64_t in2_features = 0;
  int64_t out_features = 0;
  bool bias = true;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("in1_features", &in1_features)
        .required("in2_features", &in2_features)
        .required("out_features", &out_features)
        .optional("bias", &bias);
  }
};

// Computes `input1 @ weight[k] @ input2 + bias[k]` for each output k.
struct Bilinear : AffineLayer<Bilinear, BilinearOptions> {
  using AffineLayer::AffineLayer;
  static constexpr const char* kName = "Bilinear";
  static constexpr std::array kInputs{"input1", "input2"};
  Tensor forward(const Tensor& input1, const Tensor& input2) const;
  void build_(const Placement& placement) const;
};

struct EmbeddingOptions {
  int64_t num_embeddings = 0;
  int64_t embedding_dim = 0;
  std::optional<int64_t> padding_idx = {};
  std::optional<double> max_norm = {};  // Not supported, so it must stay empty.
  double norm_type = 2;
  bool scale_grad_by_freq = false;
  bool sparse = false;  // Not supported, so it must stay false.

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("num_embeddings", &num_embeddings)
        .required("embedding_dim", &embedding_dim)
        .optional("padding_idx", &padding_idx)
        .optional("max_norm", &max_norm)
        .optional("norm_type", &norm_type)
        .optional("scale_grad_by_freq", &scale_grad_by_freq)
        .optional("sparse", &sparse);
  }
};

// Looks up rows of a table by their indices.
struct Embedding : Layer<Embedding, EmbeddingOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "Embedding";
  Tensor weight() const { return own_tensor_("weight"); }
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

struct ConvOptions {
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  Shape kernel_size = {};
  Shape stride = 1;
  Padding padding = Shape{0};
  Shape dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  std::string padding_mode = "zeros";  // Or "reflect", "replicate" or "circular".

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("in_channels", &in_channels)
        .required("out_channels", &out_channels)
        .required("kernel_size", &kernel_size)
        .optional("stride", &stride)
        .optional("padding", &padding)
        .optional("dilation", &dilation)
        .optional("groups", &groups)
        .optional("bias", &bias)
        .optional("padding_mode", &padding_mode);
  }
};

template <int kDims>
struct ConvNd : AffineLayer<ConvNd<kDims>, ConvOptions> {
  using AffineLayer<ConvNd<kDims>, ConvOptions>::AffineLayer;
  static constexpr const char* kName = detail::name_for_dims(kDims, {"Conv1d", "Conv2d", "Conv3d"});
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

// Convolutions over 1, 2 and 3 spatial dimensions.
using Conv1d = ConvNd<1>;
using Conv2d = ConvNd<2>;
using Conv3d = ConvNd<3>;

struct ConvTransposeOptions {
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  Shape kernel_size = {};
  Shape stride = 1;
  Shape padding = 0;
  Shape output_padding = 0;
  int64_t groups = 1;
  bool bias = true;
  Shape dilation = 1;
  std::string padding_mode = "zeros";  // No other mode is supported.

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("in_channels", &in_channels)
        .required("out_channels", &out_channels)
        .required("kernel_size", &kernel_size)
        .optional("stride", &stride)
        .optional("padding", &padding)
        .optional("output_padding", &output_padding)
        .optional("groups", &groups)
        .optional("bias", &bias)
        .optional("dilation", &dilation)
        .optional("padding_mode", &padding_mode);
  }
};

template <int kDims>
struct ConvTransposeNd : AffineLayer<ConvTransposeNd<kDims>, ConvTransposeOptions> {
  using AffineLayer<ConvTransposeNd<kDims>, ConvTransposeOptions>::AffineLayer;
  static constexpr const char* kName =
      detail::name_for_dims(kDims, {"ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"});
  Tensor forward(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

// Transposed convolutions over 1, 2 and 3 spatial dimensions.
using ConvTranspose1d = ConvTransposeNd<1>;
using ConvTranspose2d = ConvTransposeNd<2>;
using ConvTranspose3d = ConvTransposeNd<3>;

}  // namespace taper::nn
