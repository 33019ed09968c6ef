#include "quantization/layers.h"

#include <taper/ops.h>

#include <map>

#include "core/fused/quant_params.h"
#include "graph/node_builder.h"
#include "quantization/adapter_modules.h"
#include "quantization/constants.h"

namespace taper::detail {
namespace {

// ATen has many convolution operators. They are known by their names and arguments.
bool is_untransposed_convolution(const Node& node) {
  const Op& op = *node.op;
  if (op.name.find("conv") == std::string_view::npos || op.find("input") != 0 || op.find("weight") != 1 ||
      op.find("dilation") < 0)
    return false;
  if (op.find("output_padding") < 0) return true;
  return op.find("transposed") >= 0 && is_constant(node.input("transposed")) &&
         !node.input("transposed").as<bool>();
}

std::optional<WeightUse> match_weight_argument(const Node& node, size_t index) {
  if (!node.op || !has_one_tensor_result(node)) return std::nullopt;
  using Kind = WeightUse::Kind;
  const auto use = [&](Kind kind, std::string_view input, std::string_view weight, bool is_transposed) {
    return WeightUse{index, kind, input, weight, node.input(weight).get<Tensor>(), is_transposed};
  };
  if (calls<nodes::linear>(node)) return use(Kind::linear, "input", "weight", false);
  if (calls<nodes::addmm>(node)) return use(Kind::linear, "mat1", "mat2", true);
  if (calls<nodes::mm, nodes::bmm>(node)) return use(Kind::linear, "self", "mat2", true);
  if (calls<nodes::matmul>(node)) return use(Kind::linear, "self", "other", true);
  if (calls<nodes::embedding>(node)) return use(Kind::embedding, "indices", "weight", false);
  if (is_untransposed_convolution(node)) return use(Kind::convolution, "input", "weight", false);
  return std::nullopt;
}

// PyTorch decomposes a linear layer on a strided input into a bmm with the weight expanded. This returns the
// matrix that `t` repeats, or an undefined tensor.
Tensor repeated_matrix(const ConstantValues& constants, Tensor t) {
  const Shape matrix = t.shape().slice(std::max<int64_t>(t.dim() - 2, 0), t.dim());
  while (t.dim() > 2 && t.shape().slice(t.dim() - 2, t.dim()) == matrix) {
    const Node* node = constants.producer(t);
    if (!calls<nodes::view, nodes::expand>(node)) break;
    t = self_tensor(*node);
  }
  return t.shape() == matrix ? t : Tensor();
}

// `weight` holds the values of the use's matrix.
bool can_quantize(const WeightUse& use, const Node& node, const Tensor& weight) {
  if (!weight.defined() || weight.numel() == 0) return false;
  if (!is_half(weight.dtype()) && weight.dtype() != DType::float32) return false;
  if (use.kind == WeightUse::Kind::convolution) {
    if (weight.dim() < 3 || !is_constant(node.input("groups"))) return false;
    const bool is_depthwise = weight.size(1) == 1 && node.input("groups").as<int64_t>() > 1;
    if (is_depthwise) return false;
  } else if (weight.dim() != 2) {
    return false;
  }
  return isfinite(amax(weight) - amin(weight)).item<bool>();
}

// An embedding table has one scale for each row, so its columns should have similar magnitudes. GPT-2's table
// has small columns where its activations are huge, and without this its perplexity rises by 5%.
void equalize_embedding(const ConstantValues& constants, Layer& layer) {
  constexpr double kMinColumnScale = 1.0 / 256;
  if (std::ranges::count(layer.uses, WeightUse::Kind::embedding, &WeightUse::kind) == 0) return;
  const auto table_of = [&](const WeightUse& use) {
    const Tensor matrix = constants.value_of(use.matrix);
    return use.is_transposed ? matrix.t() : matrix;
  };
  const Tensor table = table_of(layer.uses[0]);
  const auto reads_same_table = [&](const WeightUse& use) {
    return use.kind != WeightUse::Kind::convolution && view_key(table_of(use)) == view_key(table);
  };
  if (!std::ranges::all_of(layer.uses, reads_same_table)) return;
  const Tensor peaks = maximum(amax(table, {0}), -amin(table, {0})).to(DType::float32);
  const Tensor scales = clamp_min(nan_to_num(peaks / amax(peaks), 1), kMinColumnScale).to(table.dtype());
  for (WeightUse& use : layer.uses) use.column_scales = scales;
}

// A convolution on a skip connection would store floats only for the sum to read them. If its result is
// quantized too, it can store bytes.
void add_skip_connections(const Graph& graph, std::vector<Layer>& layers) {
  // The layer that makes each convolution's result, before or after a batch norm.
  std::map<Symbol, Layer*> makers;
  for (Layer& layer : layers) {
    for (const WeightUse& use : layer.uses) {
      if (use.kind == WeightUse::Kind::convolution)
        makers[symbol_of(graph.nodes[use.node].result())] = &layer;
    }
  }
  std::vector<int64_t> readers(graph.symbol_count());
  for (const Node& node : graph.nodes) for_symbols(node.inputs, [&](Symbol symbol) { ++readers[symbol]; });
  // Returns the layer that makes a value, if only one node reads that value.
  const auto sole_maker = [&](const Value& value) -> Layer* {
    const auto found = makers.find(symbol_of(value));
    return found != makers.end() && readers[found->first] == 1 ? found->second : nullptr;
  };
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    if (is_batch_norm(node)) {
      if (Layer* layer = sole_maker(self_of(node))) makers[symbol_of(node.outputs[0])] = layer;
    } else if (is_tensor_sum(node) && sole_maker(node.input("self"))) {
      if (Layer* layer = sole_maker(node.input("other")))
        layer->uses.push_back({.node = i, .kind = WeightUse::Kind::skip_connection, .input = "other"});
    }
  }
}

// A module that uses several weights, as nn.MultiheadAttention does, has several layers. Those take the names
// of their weights.
void make_names_distinct(std::vector<Layer>& layers) {
  std::map<std::string, int> counts;
  for (const Layer& layer : layers) ++counts[layer.name];
  for (Layer& layer : layers) {
    if (counts[layer.name] > 1) layer.name = layer.paths[1];
  }
}

}  // namespace

std::optional<WeightUse> match_weight_use(const Graph& graph, size_t index, const ConstantValues& constants) {
  const Node& node = graph.nodes[index];
  std::optional<WeightUse> use = match_weight_argument(node, index);
  if (use && calls<nodes::bmm>(node)) use->matrix = repeated_matrix(constants, use->matrix);
  return use && use->matrix.defined() ? use : std::nullopt;
}

bool is_tensor_sum(const Node& node) {
  return calls<nodes::add_Tensor>(node) || node.op == &form_add__Tensor;
}

bool is_batch_norm(const Node& node) { return node.op && node.op->find("running_mean") >= 0; }

bool WeightUse::has_whole_groups() const { return kind == Kind::linear && input_count() % kInt4Group == 0; }

// An embedding's errors go straight into every later layer. So it, and any layer tied to it, keeps 8 bits.
int64_t weight_bits(const Layer& layer, Scheme scheme) {
  return has_int4_weights(scheme) && std::ranges::all_of(layer.uses, &WeightUse::has_whole_groups) ? 4 : 8;
}

bool Layer::is_inside(const std::string& module) const {
  return std::ranges::any_of(paths, [&](const std::string& path) { return detail::is_inside(path, module); });
}

std::vector<Layer> find_layers(const Exported& model) {
  const ConstantValues constants(model);
  std::vector<Layer> layers;
  std::map<const Storage*, size_t> layer_by_storage;
  for (size_t i = 0; i < model.graph.nodes.size(); ++i) {
    const Node& node = model.graph.nodes[i];
    const std::optional<WeightUse> use = match_weight_use(model.graph, i, constants);
    if (!use || node.autocast || is_adapter_module(node.module)) continue;
    const Weight* source = constants.source_of(use->matrix);
    if (!source || !is_floating_point(source->tensor.dtype())) continue;
    const bool is_prepared = calls<nodes::fake_quantize_weight>(constants.producer(use->matrix));
    if (is_prepared || !can_quantize(*use, node, constants.value_of(use->matrix))) continue;

    const auto [entry, is_new] = layer_by_storage.try_emplace(storage_of(source->tensor), layers.size());
    if (is_new) layers.emplace_back();
    Layer& layer = layers[entry->second];
    layer.storage = entry->first;
    // An embedding that is tied to an output layer goes by the name of that layer.
    if (is_new || layer.uses.back().kind == WeightUse::Kind::embedding)
      layer.name = node.module.empty() ? source->name : node.module;
    layer.paths.push_back(node.module);
    layer.paths.push_back(source->name);
    layer.uses.push_back(*use);
  }
  make_names_distinct(layers);
  for (Layer& layer : layers) equalize_embedding(constants, layer);
  add_skip_connections(model.graph, layers);
  return layers;
}

std::optional<std::vector<Layer>> same_layers_in_training(const Exported& model,
                                                          std::span<const Layer> layers) {
  Exported training = model;
  training.graph = model.training->graph;
  const std::vector<Layer> candidates = find_layers(training);
  const auto is_skip_connection = [](const WeightUse& use) {
    return use.kind == WeightUse::Kind::skip_connection;
  };
  std::vector<Layer> found;
  for (const Layer& layer : layers) {
    const auto counterpart = std::ranges::find(candidates, layer.paths, &Layer::paths);
    if (counterpart == candidates.end()) return std::nullopt;
    found.push_back(*counterpart);
    std::vector<WeightUse>& uses = found.back().uses;
    // The two modes may differ in their skip connections, as they do with stochastic depth.
    if (uses.size() != layer.uses.size()) std::erase_if(uses, is_skip_connection);
    for (size_t i = 0; i < uses.size(); ++i) {
      if (uses[i].kind != layer.uses[i].kind) return std::nullopt;
      uses[i].input_range = layer.uses[i].input_range;
      uses[i].has_outliers = layer.uses[i].has_outliers;
    }
  }
  return found;
}

}  // namespace taper::detail
