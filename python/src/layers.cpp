// Binds the functions that the layers of taper.nn share with the C++ layers, and the initializers.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "formats/tensors/state_dict.h"
#include "nn/adaptive_softmax.h"
#include "nn/functional.h"
#include "nn/weight_transforms.h"

namespace taper::python {
namespace {

// Runs multi-head attention up to the output projection. The keywords are the members of MultiheadCall.
std::array<Tensor, 2> attend(const nb::kwargs& given) {
  MultiheadCall call;
  const auto read = [&]<class T>(const char* name, T& member) {
    if (!nb::try_cast(given[name], member))
      fail_type("attention cannot take this {} as its {}", class_of(given[name]), name);
  };
  const auto read_tensors = [&](const char* name, std::span<Tensor> members) {
    const nb::object items = given[name];
    for (size_t i = 0; i < members.size(); ++i) members[i] = to_value(items[i]).as<Tensor>();
  };
  call.weights.resize(nb::cast<nb::list>(given["weights"]).size());
  read_tensors("inputs", call.inputs);
  read_tensors("weights", call.weights);
  read_tensors("bias_kv", call.bias_kv);
  read_tensors("static_kv", call.static_kv);
  call.bias = to_value(given["bias"]).as<Tensor>();
  call.attn_mask = to_value(given["attn_mask"]).as<Tensor>();
  call.key_padding_mask = to_value(given["key_padding_mask"]).as<Tensor>();
  read("heads", call.heads);
  read("dropout", call.dropout);
  read("batch_first", call.batch_first);
  read("add_zero_attn", call.add_zero_attn);
  read("need_weights", call.need_weights);
  read("average_weights", call.average_weights);
  read("is_causal", call.is_causal);
  return maybe_interruptibly(true, [&] { return multihead_attention(call); });
}

nn::Argument to_layer_argument(nb::handle object) {
  const Value value = to_value(object);
  if (value.is_none()) return std::nullopt;
  if (value.is<Tensor>()) return value.get<Tensor>();
  if (value.is<TensorList>()) return value.get<TensorList>();
  if (value.is<SizeList>()) return value.as<Shape>();
  if (value.is<std::string>()) return value.get<std::string>();
  if (value.is<DType>()) return value.get<DType>();
  nn::Argument number = 0;
  number.value = value.get<Scalar>();
  return number;
}

std::vector<nn::Argument> layer_arguments(const nb::args& args, const nb::kwargs& kwargs) {
  std::vector<nn::Argument> arguments;
  for (const nb::handle arg : args) arguments.push_back(to_layer_argument(arg));
  for (const auto [name, arg] : kwargs)
    arguments.push_back(nn::arg(nb::cast<std::string>(name), to_layer_argument(arg)));
  return arguments;
}

// Constructs a C++ layer from positional and named arguments.
using MakeLayer = nn::Module (*)(const std::vector<nn::Argument>&);

template <class Layer>
nn::Module make_layer(const std::vector<nn::Argument>& arguments) {
  return Layer(arguments, typename Layer::Loose_());
}

template <class Layer>
std::string layer_signature() {
  typename Layer::Options options;
  ArgumentBinder binder;
  options.declare_(binder);
  return binder.signature();
}

// Adds `signatures`, which maps each layer's name to its constructor's signature, and `build(name, ...)`,
// which constructs a layer.
template <class... Layers>
void bind_layer_makers(nb::module_& module) {
  const nb::dict signatures;
  for (const auto& [name, signature] : {std::pair(Layers::kName, &layer_signature<Layers>)...})
    signatures[name] = signature();
  module.attr("signatures") = signatures;
  module.def("build", [](std::string_view kind, const nb::args& args, const nb::kwargs& kwargs) {
    for (const auto& [name, make] :
         {std::pair<const char*, MakeLayer>(Layers::kName, &make_layer<Layers>)...}) {
      if (name == kind) return make(layer_arguments(args, kwargs));
    }
    fail("there is no layer {}", kind);
  });
}

// Exposes the C++ layers to the tests, which compare them with PyTorch's layers.
void bind_cpp_layers(nb::module_& module) {
  using namespace nn;
  bind_layer_makers<
      Identity, Flatten, Linear, Bilinear, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d,
      ConvTranspose3d, Embedding, LayerNorm, RMSNorm, GroupNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d,
      InstanceNorm1d, InstanceNorm2d, InstanceNorm3d, Dropout, Dropout1d, Dropout2d, Dropout3d, AlphaDropout,
      MaxPool1d, MaxPool2d, MaxPool3d, AvgPool1d, AvgPool2d, AvgPool3d, AdaptiveAvgPool1d, AdaptiveAvgPool2d,
      AdaptiveAvgPool3d, AdaptiveMaxPool1d, AdaptiveMaxPool2d, AdaptiveMaxPool3d, PixelShuffle, ZeroPad2d,
      ReflectionPad2d, ReplicationPad2d, ReLU, ReLU6, LeakyReLU, PReLU, ELU, CELU, SELU, GELU, SiLU, Mish,
      GLU, Sigmoid, LogSigmoid, Tanh, Hardtanh, Hardsigmoid, Hardswish, Softplus, Softmax, LogSoftmax,
      MSELoss, L1Loss, SmoothL1Loss, HuberLoss, CrossEntropyLoss, NLLLoss, BCELoss, BCEWithLogitsLoss,
      KLDivLoss, MarginRankingLoss, CosineEmbeddingLoss, TripletMarginLoss, LinearCrossEntropyLoss,
      AdaptiveLogSoftmaxWithLoss, CosineSimilarity, RNN, GRU, LSTM, RNNCell, GRUCell, LSTMCell,
      MultiheadAttention, TransformerEncoderLayer, TransformerDecoderLayer, Transformer>(module);
  nb::class_<nn::Module>(module, "Layer")
      .def("__call__",
           [](const nn::Module& layer, const nb::args& args, const nb::kwargs& kwargs) {
             const TensorList results = layer.call(layer_arguments(args, kwargs));
             return to_python(Values(results.begin(), results.end()));
           })
      .def("train", [](const nn::Module& layer, bool mode) { return nn::Module(layer.train(mode)); })
      .def("parameters", &nn::Module::parameters)
      .def("state_dict", [](const nn::Module& layer) { return as_dict(layer.state_dict()); })
      .def("load_state_dict",
           [](const nn::Module& layer, nb::handle state) { layer.load_state_dict(from_mapping(state)); });
}

void bind_initializers(nb::module_ module) {
  using namespace nb::literals;
  using namespace nn::init;
  const auto generator = "generator"_a = nb::none();
  module.def("calculate_gain", calculate_gain, "nonlinearity"_a, "param"_a = nb::none());
  module.def("fans_of", fans_of);
  module.def("dirac_", dirac_, "tensor"_a, "groups"_a = 1);
  module.def("sparse_", sparse_, "tensor"_a, "sparsity"_a, "std"_a = 0.01, generator);
  module.def("uniform_", nn::init::uniform_, "tensor"_a, "a"_a = 0.0, "b"_a = 1.0, generator);
  module.def("normal_", nn::init::normal_, "tensor"_a, "mean"_a = 0.0, "std"_a = 1.0, generator);
  module.def("trunc_normal_", trunc_normal_, "tensor"_a, "mean"_a = 0.0, "std"_a = 1.0, "a"_a = -2.0,
             "b"_a = 2.0, generator);
  for (const auto& [name, function] : {std::pair("xavier_uniform_", &xavier_uniform_),
                                       {"xavier_normal_", xavier_normal_},
                                       {"orthogonal_", orthogonal_}})
    module.def(name, function, "tensor"_a, "gain"_a = 1.0, generator);
  for (const auto& [name, function] :
       {std::pair("kaiming_uniform_", &kaiming_uniform_), {"kaiming_normal_", kaiming_normal_}})
    module.def(name, function, "tensor"_a, "a"_a = 0.0, "mode"_a = "fan_in", "nonlinearity"_a = "leaky_relu",
               generator);
}

// A PackedSequence crosses as the tuple of its four tensors.
void bind_sequences(nb::module_& module) {
  using namespace nn::utils::rnn;
  static constexpr auto as_fields = [](const PackedSequence& packed) {
    return std::array{packed.data, packed.batch_sizes, packed.sorted_indices, packed.unsorted_indices};
  };
  module.def("pack_padded_sequence",
             [](const Tensor& input, const Tensor& lengths, bool batch_first, bool is_sorted) {
               return as_fields(pack_padded_sequence(input, lengths, batch_first, is_sorted));
             });
  module.def("pack_sequence", [](const TensorList& sequences, bool is_sorted) {
    return as_fields(pack_sequence(sequences, is_sorted));
  });
  module.def("pad_packed_sequence", [](const std::array<Tensor, 4>& fields, bool batch_first,
                                       double padding_value, std::optional<int64_t> total_length) {
    return pad_packed_sequence({fields[0], fields[1], fields[2], fields[3]}, batch_first, padding_value,
                               total_length);
  });
}

void bind_adaptive_softmax(nb::module_& module) {
  module.def("adaptive_tail_sizes", adaptive_tail_sizes);
  nb::class_<AdaptiveSoftmax>(module, "AdaptiveSoftmax")
      .def("__init__",
           [](AdaptiveSoftmax* self, std::vector<int64_t> ends, const nb::object& head,
              const nb::object& tails) {
             check(!ends.empty(), "there are no cutoffs");
             new (self) AdaptiveSoftmax{
               std::move(ends),
               [head](const Tensor& input) { return nb::cast<Tensor>(call_python(head, input)); },
               [tails](int64_t cluster, const Tensor& input) {
                 return nb::cast<Tensor>(call_python(tails[nb::int_(cluster)], input));
               }};
           })
      .def("loss", &AdaptiveSoftmax::loss)
      .def("log_prob", &AdaptiveSoftmax::log_prob)
      .def("predict", &AdaptiveSoftmax::predict);
}

void bind_layer_utilities(nb::module_& module) {
  const auto optional = nb::arg().none();
  module.def("get_total_norm", nn::utils::get_total_norm)
      .def("clip_grads_with_norm_", nn::utils::clip_grads_with_norm_)
      .def("parameters_to_vector", nn::utils::parameters_to_vector)
      .def("vector_to_parameters", nn::utils::vector_to_parameters)
      .def("power_iteration", power_iteration)
      .def("spectrally_normalized", spectrally_normalized)
      .def("orthonormal_columns", orthonormal_columns)
      .def("householder_coordinates", householder_coordinates)
      .def("completed_basis", completed_basis)
      .def("fold_batch_norm", fold_batch_norm, nb::arg(), optional, nb::arg(), nb::arg(), nb::arg(), optional,
           optional, nb::arg());
}

}  // namespace

void bind_layers(nb::module_& module) {
  nb::module_ shared = module.def_submodule("_nn");
  shared.def("reset_uniformly", reset_uniformly).def("reset_attention", reset_attention);
  shared.def("mask_as_bias", mask_as_bias).def("attend", attend).def("gumbel_softmax", gumbel_softmax);
  bind_sequences(shared);
  bind_adaptive_softmax(shared);
  bind_layer_utilities(shared);
  module.def("_copy_state_dict", [](nb::handle own, nb::handle state) {
    copy_state_dict(from_mapping(own), from_mapping(state), true);
  });
  nb::module_ cpp_layers = module.def_submodule("_cpp_layers");
  bind_cpp_layers(cpp_layers);
  bind_initializers(module.def_submodule("_init"));
}

}  // namespace taper::python
