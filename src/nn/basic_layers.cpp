// Linear layers, convolutions, norms, embeddings, activations, pools and losses.
#include <taper/ops.h>

#include "nn/functional.h"
#include "nn/module.h"

namespace taper::detail {
namespace {

namespace init = nn::init;
using Role = ModuleState::Role;

// The 2 of "Conv2d".
int64_t dims_of(const ModuleState& m) { return m.kind->name.end()[-2] - '0'; }

Shape sizes(const Value& value, int64_t count) {
  return value.is<Scalar>() ? Shape::filled(count, value.as<int64_t>()) : value.as<Shape>();
}

void fill_if_there(ModuleState& m, const char* name, double value) {
  if (const Tensor t = m.tensor(name); t.defined()) init::constant_(t, value);
}

void reset_product(ModuleState& m) {
  const Tensor weight = m.tensor("weight");
  reset_uniformly({weight, m.tensor("bias")}, product(weight.shape().slice(1, weight.dim())));
}

void reset_bilinear(ModuleState& m) {
  reset_uniformly({m.tensor("weight"), m.tensor("bias")}, m.tensor("weight").size(1));
}

void build_linear(ModuleState& m) {
  const Settings& s = m.settings;
  const bool is_bilinear = s.find("in1_features") != nullptr;
  const Shape inputs = is_bilinear ? Shape{s.number("in1_features"), s.number("in2_features")}
                                   : Shape{s.number("in_features")};
  m.add_parameter("weight", Shape{s.number("out_features")} + inputs);
  m.add_parameter("bias", {s.number("out_features")}, s.flag("bias"));
}

void build_convolution(ModuleState& m) {
  Settings& s = m.settings;
  const bool is_transposed = s.find("output_padding") != nullptr;
  for (const char* name : {"kernel_size", "stride", "padding", "output_padding", "dilation"}) {
    if (s.find(name) && !s[name].is<std::string>()) s.set(name, sizes(s[name], dims_of(m)));
  }
  const int64_t inputs = s.number("in_channels");
  const int64_t outputs = s.number("out_channels");
  const int64_t groups = s.number("groups");
  check(groups > 0 && inputs % groups == 0 && outputs % groups == 0,
        "{} and {} channels cannot form {} groups", inputs, outputs, groups);
  const std::string& mode = s["padding_mode"].get<std::string>();
  check(
      mode == "zeros" || (!is_transposed && (mode == "reflect" || mode == "replicate" || mode == "circular")),
      "the padding mode '{}' is not supported", mode);
  m.add_parameter("weight",
                  (is_transposed ? Shape{inputs, outputs / groups} : Shape{outputs, inputs / groups}) +
                      s["kernel_size"].as<Shape>());
  m.add_parameter("bias", {outputs}, s.flag("bias"));
}

Values convolve(ModuleState& m, const Settings& inputs) {
  const Settings& s = m.settings;
  const std::string name = format("aten::conv{}d", dims_of(m));
  const bool is_named = s["padding"].is<std::string>();
  const std::string& mode = s["padding_mode"].get<std::string>();
  if (mode == "zeros") return m.run_operator(is_named ? name + ".padding" : name, {inputs["input"]});
  Shape padding;
  for (int64_t d = dims_of(m) - 1; d >= 0; --d) {
    const int64_t span = sizes(s["dilation"], dims_of(m))[d] * (m.tensor("weight").size(2 + d) - 1);
    const int64_t total = !is_named                                   ? 2 * sizes(s["padding"], dims_of(m))[d]
                          : s["padding"].get<std::string>() == "same" ? span
                                                                      : 0;
    padding = padding + Shape{total / 2, total - total / 2};
  }
  return m.run_operator(name, {pad(inputs.tensor("input"), padding, mode), m.tensor("weight"),
                               m.tensor("bias"), s["stride"], 0});
}

void add_affine(ModuleState& m, const Shape& shape, bool affine) {
  m.add_parameter("weight", shape, affine);
  if (m.kind->name != "RMSNorm") m.add_parameter("bias", shape, affine && m.settings.flag("bias"));
}

void reset_norm(ModuleState& m) {
  for (const char* name : {"weight", "running_var"}) fill_if_there(m, name, 1);
  for (const char* name : {"bias", "running_mean", "num_batches_tracked"}) fill_if_there(m, name, 0);
}

void build_row_norm(ModuleState& m) {
  const Shape shape = sizes(m.settings["normalized_shape"], 1);
  m.settings.set("normalized_shape", shape);
  add_affine(m, shape, m.settings.flag("elementwise_affine"));
}

void build_group_norm(ModuleState& m) {
  const int64_t groups = m.settings.number("num_groups");
  const int64_t channels = m.settings.number("num_channels");
  check(groups > 0 && channels % groups == 0, "{} channels cannot form {} groups", channels, groups);
  add_affine(m, {channels}, m.settings.flag("affine"));
}

void build_batch_norm(ModuleState& m) {
  const Shape shape{m.settings.number("num_features")};
  add_affine(m, shape, m.settings.flag("affine"));
  const bool tracks = m.settings.flag("track_running_stats");
  for (const char* name : {"running_mean", "running_var"})
    m.put(name, tracks ? empty(shape, m.settings["dtype"].maybe<std::optional<DType>>()) : Tensor(),
          Role::buffer);
  m.put("num_batches_tracked", tracks ? empty({}, DType::int64) : Tensor(), Role::buffer);
}

Values normalize_channels(ModuleState& m, const Settings& inputs) {
  const Settings& s = m.settings;
  const bool by_instance = m.kind->name.starts_with("Instance");
  const Tensor given = inputs.tensor("input");
  const bool is_short = given.dim() == dims_of(m) + 1 && (by_instance || dims_of(m) == 1);
  check(given.dim() == dims_of(m) + 2 || is_short, "{} cannot take an input of shape {}", m.kind->name,
        given.shape());
  const bool tracks = s.flag("track_running_stats") && m.tensor("running_mean").defined();
  const bool from_input = m.training || !m.tensor("running_mean").defined();
  const Tensor x = is_short && by_instance ? given.unsqueeze(0) : given;
  check(!from_input || x.numel() != x.size(1) * (by_instance ? x.size(0) : 1),
        "{} needs more than one value for each channel in training, but the shape is {}", m.kind->name,
        given.shape());
  double momentum = s["momentum"].is_none() ? 0 : s["momentum"].as<double>();
  if (const Tensor counter = m.tensor("num_batches_tracked");
      m.training && tracks && !by_instance && counter.defined()) {
    counter.add_(1);
    if (s["momentum"].is_none()) momentum = 1 / counter.item<double>();
  }
  const auto statistic = [&](const char* name) { return tracks || !m.training ? m.tensor(name) : Tensor(); };
  const Tensor result = (by_instance ? instance_norm : batch_norm)(
      x, m.tensor("weight"), m.tensor("bias"), statistic("running_mean"), statistic("running_var"),
      from_input, momentum, s["eps"].as<double>(), false);
  return {is_short && by_instance ? result.squeeze(0) : result};
}

void build_embedding(ModuleState& m) {
  Settings& s = m.settings;
  const int64_t rows = s.number("num_embeddings");
  check(s["max_norm"].is_none() && !s.flag("sparse"), "max_norm and sparse gradients are not supported");
  if (!s["padding_idx"].is_none()) {
    const int64_t row = s.number("padding_idx");
    check_index(row >= -rows && row < rows, "padding_idx {} is out of range for {} rows", row, rows);
    s.set("padding_idx", row < 0 ? row + rows : row);
  }
  m.add_parameter("weight", {rows, s.number("embedding_dim")});
}

void reset_embedding(ModuleState& m) {
  init::normal_(m.tensor("weight"));
  if (!m.settings["padding_idx"].is_none())
    m.tensor("weight").detach()[m.settings.number("padding_idx")].zero_();
}

Values look_up(ModuleState& m, const Settings& inputs) {
  return m.run_operator("aten::embedding", {m.tensor("weight"), inputs["input"]});
}

Values max_pool(ModuleState& m, const Settings& inputs) {
  const char* suffix = m.settings.flag("return_indices") ? "_with_indices" : "";
  return m.run_operator(format("aten::max_pool{}d{}", dims_of(m), suffix), {inputs["input"]});
}

Values adaptive_max_pool(ModuleState& m, const Settings& inputs) {
  Values results = m.run_operator(format("aten::adaptive_max_pool{}d", dims_of(m)), {inputs["input"]});
  results.resize(m.settings.flag("return_indices") ? 2 : 1);
  return results;
}

void check_probability(ModuleState& m) {
  const auto p = m.settings["p"].as<double>();
  check(p >= 0 && p <= 1, "a probability must be from 0 to 1, not {}", p);
}

// An input without a batch has its channels first.
Values drop_channels(ModuleState& m, const Settings& inputs) {
  const Tensor x = inputs.tensor("input");
  if (x.dim() != dims_of(m) + 1) return m.run_operator("aten::feature_dropout", {x});
  return {m.run_operator("aten::feature_dropout", {x.unsqueeze(0)})[0].get<Tensor>().squeeze(0)};
}

// A loss keeps its weights as buffers.
void build_loss(ModuleState& m) {
  for (const char* name : {"weight", "pos_weight"}) {
    if (m.settings.find(name)) m.put(name, m.settings.tensor(name), Role::buffer);
    std::erase_if(m.settings.items, [&](const auto& item) { return item.first == name; });
  }
}

Values divergence(ModuleState& m, const Settings& inputs) {
  const Tensor x = inputs.tensor("input");
  if (m.settings["reduction"].get<std::string>() != "batchmean")
    return m.run_operator("aten::kl_div", {x, inputs["target"]});
  return {kl_div(x, inputs.tensor("target"), 2, m.settings.flag("log_target")) /
          (x.dim() == 0 ? 1 : x.size(0))};
}

Values pad_image(const ModuleState& m, const Settings& inputs, std::string_view mode) {
  return {pad(inputs.tensor("input"), sizes(m.settings["padding"], 4), mode)};
}

Values in_turn(ModuleState& m, const Settings& inputs) {
  Values values{inputs["input"]};
  for (const auto& [name, child] : m.children) (values = child.state_().call(values)).resize(1);
  return values;
}

constexpr std::string_view kInput = "input", kPair = "input target";
constexpr std::string_view kConvolution =
    "in_channels out_channels kernel_size stride=1 padding=0 dilation=1 groups=1 bias=True "
    "padding_mode=zeros";
constexpr std::string_view kTransposed =
    "in_channels out_channels kernel_size stride=1 padding=0 output_padding=0 groups=1 bias=True dilation=1 "
    "padding_mode=zeros";
constexpr std::string_view kBatchNorm =
    "num_features eps=1e-5 momentum=0.1 affine=True track_running_stats=True bias=True";
constexpr std::string_view kInstanceNorm =
    "num_features eps=1e-5 momentum=0.1 affine=False track_running_stats=False bias=True";
constexpr std::string_view kMaxPool =
    "kernel_size stride=None padding=0 dilation=1 return_indices=False ceil_mode=False";
constexpr std::string_view kAveragePool =
    "kernel_size stride=None padding=0 ceil_mode=False count_include_pad=True divisor_override=None";
constexpr std::string_view kDropout = "p=0.5 inplace=False", kInPlace = "inplace=False";

// clang-format off
constexpr LayerKind kLayers[] = {
    {"Identity", "", kInput, {}, nullptr, nullptr, [](ModuleState&, const Settings& in) { return Values{in["input"]}; }},
    {"Sequential", "", kInput, {}, nullptr, nullptr, in_turn},
    {"Flatten", "start_dim=1 end_dim=-1", kInput, "aten::flatten.using_ints"},
    {"Linear", "in_features out_features bias=True", kInput, "aten::linear", build_linear, reset_product},
    {"Bilinear", "in1_features in2_features out_features bias=True", "input1 input2", "aten::bilinear",
     build_linear, reset_bilinear},
    {"Conv1d", kConvolution, kInput, {}, build_convolution, reset_product, convolve},
    {"Conv2d", kConvolution, kInput, {}, build_convolution, reset_product, convolve},
    {"Conv3d", kConvolution, kInput, {}, build_convolution, reset_product, convolve},
    {"ConvTranspose1d", kTransposed, kInput, "aten::conv_transpose1d", build_convolution, reset_product},
    {"ConvTranspose2d", kTransposed, kInput, "aten::conv_transpose2d.input", build_convolution, reset_product},
    {"ConvTranspose3d", kTransposed, kInput, "aten::conv_transpose3d.input", build_convolution, reset_product},
    {"Embedding", "num_embeddings embedding_dim padding_idx=None max_norm=None norm_type=2.0 "
     "scale_grad_by_freq=False sparse=False", kInput, {}, build_embedding, reset_embedding, look_up},

    {"LayerNorm", "normalized_shape eps=1e-5 elementwise_affine=True bias=True", kInput, "aten::layer_norm",
     build_row_norm, reset_norm},
    {"RMSNorm", "normalized_shape eps=None elementwise_affine=True", kInput, "aten::rms_norm", build_row_norm,
     reset_norm},
    {"GroupNorm", "num_groups num_channels eps=1e-5 affine=True bias=True", kInput, "aten::group_norm",
     build_group_norm, reset_norm},
    {"BatchNorm1d", kBatchNorm, kInput, {}, build_batch_norm, reset_norm, normalize_channels},
    {"BatchNorm2d", kBatchNorm, kInput, {}, build_batch_norm, reset_norm, normalize_channels},
    {"BatchNorm3d", kBatchNorm, kInput, {}, build_batch_norm, reset_norm, normalize_channels},
    {"InstanceNorm1d", kInstanceNorm, kInput, {}, build_batch_norm, reset_norm, normalize_channels},
    {"InstanceNorm2d", kInstanceNorm, kInput, {}, build_batch_norm, reset_norm, normalize_channels},
    {"InstanceNorm3d", kInstanceNorm, kInput, {}, build_batch_norm, reset_norm, normalize_channels},

    {"Dropout", kDropout, kInput, "aten::dropout", check_probability},
    {"Dropout1d", kDropout, kInput, {}, check_probability, nullptr, drop_channels},
    {"Dropout2d", kDropout, kInput, "aten::feature_dropout", check_probability},
    {"Dropout3d", kDropout, kInput, {}, check_probability, nullptr, drop_channels},
    {"AlphaDropout", kDropout, kInput, "aten::alpha_dropout", check_probability},

    {"MaxPool1d", kMaxPool, kInput, {}, nullptr, nullptr, max_pool},
    {"MaxPool2d", kMaxPool, kInput, {}, nullptr, nullptr, max_pool},
    {"MaxPool3d", kMaxPool, kInput, {}, nullptr, nullptr, max_pool},
    {"AvgPool1d", kAveragePool.substr(0, kAveragePool.rfind(' ')), kInput, "aten::avg_pool1d"},
    {"AvgPool2d", kAveragePool, kInput, "aten::avg_pool2d"},
    {"AvgPool3d", kAveragePool, kInput, "aten::avg_pool3d"},
    {"AdaptiveAvgPool1d", "output_size", kInput, "aten::adaptive_avg_pool1d"},
    {"AdaptiveAvgPool2d", "output_size", kInput, "aten::adaptive_avg_pool2d"},
    {"AdaptiveAvgPool3d", "output_size", kInput, "aten::adaptive_avg_pool3d"},
    {"AdaptiveMaxPool1d", "output_size return_indices=False", kInput, {}, nullptr, nullptr, adaptive_max_pool},
    {"AdaptiveMaxPool2d", "output_size return_indices=False", kInput, {}, nullptr, nullptr, adaptive_max_pool},
    {"AdaptiveMaxPool3d", "output_size return_indices=False", kInput, {}, nullptr, nullptr, adaptive_max_pool},
    {"PixelShuffle", "upscale_factor", kInput, "aten::pixel_shuffle"},
    {"ZeroPad2d", "padding", kInput, {}, nullptr, nullptr,
     [](ModuleState& m, const Settings& in) { return pad_image(m, in, "constant"); }},
    {"ReflectionPad2d", "padding", kInput, {}, nullptr, nullptr,
     [](ModuleState& m, const Settings& in) { return pad_image(m, in, "reflect"); }},
    {"ReplicationPad2d", "padding", kInput, {}, nullptr, nullptr,
     [](ModuleState& m, const Settings& in) { return pad_image(m, in, "replicate"); }},

    {"ReLU", kInPlace, kInput, "aten::relu"},
    {"ReLU6", kInPlace, kInput, "aten::relu6"},
    {"LeakyReLU", "negative_slope=0.01 inplace=False", kInput, "aten::leaky_relu"},
    {"PReLU", "num_parameters=1 init=0.25", kInput, "aten::prelu",
     [](ModuleState& m) { m.add_parameter("weight", {m.settings.number("num_parameters")}); },
     [](ModuleState& m) { fill_if_there(m, "weight", m.settings["init"].as<double>()); }},
    {"ELU", "alpha=1.0 inplace=False", kInput, "aten::elu"},
    {"CELU", "alpha=1.0 inplace=False", kInput, "aten::celu"},
    {"SELU", kInPlace, kInput, "aten::selu"},
    {"GELU", "approximate=none", kInput, "aten::gelu"},
    {"SiLU", kInPlace, kInput, "aten::silu"},
    {"Mish", kInPlace, kInput, "aten::mish"},
    {"GLU", "dim=-1", kInput, "aten::glu"},
    {"Sigmoid", "", kInput, "aten::sigmoid"},
    {"LogSigmoid", "", kInput, "aten::log_sigmoid"},
    {"Tanh", "", kInput, "aten::tanh"},
    {"Hardtanh", "min_val=-1.0 max_val=1.0 inplace=False", kInput, "aten::hardtanh"},
    {"Hardsigmoid", kInPlace, kInput, "aten::hardsigmoid"},
    {"Hardswish", kInPlace, kInput, "aten::hardswish"},
    {"Softplus", "beta=1.0 threshold=20.0", kInput, "aten::softplus"},
    {"Softmax", "dim", kInput, "aten::softmax.int"},
    {"LogSoftmax", "dim", kInput, "aten::log_softmax.int"},

    {"MSELoss", "reduction=mean", kPair, "aten::mse_loss"},
    {"L1Loss", "reduction=mean", kPair, "aten::l1_loss"},
    {"SmoothL1Loss", "reduction=mean beta=1.0", kPair, "aten::smooth_l1_loss"},
    {"HuberLoss", "reduction=mean delta=1.0", kPair, "aten::huber_loss"},
    {"CrossEntropyLoss", "weight=None ignore_index=-100 reduction=mean label_smoothing=0.0", kPair,
     "aten::cross_entropy_loss", build_loss},
    {"NLLLoss", "weight=None ignore_index=-100 reduction=mean", kPair, "aten::nll_loss_nd", build_loss},
    {"BCELoss", "weight=None reduction=mean", kPair, "aten::binary_cross_entropy", build_loss},
    {"BCEWithLogitsLoss", "weight=None reduction=mean pos_weight=None", kPair,
     "aten::binary_cross_entropy_with_logits", build_loss},
    {"KLDivLoss", "reduction=mean log_target=False", kPair, {}, nullptr, nullptr, divergence},
    {"MarginRankingLoss", "margin=0.0 reduction=mean", "input1 input2 target", "aten::margin_ranking_loss"},
    {"CosineEmbeddingLoss", "margin=0.0 reduction=mean", "input1 input2 target", "aten::cosine_embedding_loss"},
    {"TripletMarginLoss", "margin=1.0 p=2.0 eps=1e-6 swap=False reduction=mean", "anchor positive negative",
     "aten::triplet_margin_loss"},
    {"CosineSimilarity", "dim=1 eps=1e-8", "x1 x2", "aten::cosine_similarity"},
};
// clang-format on

}  // namespace

std::span<const LayerKind> basic_layers() { return kLayers; }

}  // namespace taper::detail
