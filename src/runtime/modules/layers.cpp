#include "runtime/modules/layers.h"

#include <cctype>

#include "graph/aliases.h"
#include "runtime/modules/paths.h"

namespace taper::detail {
namespace {

// Turns both "aten::max_pool2d.out" and "MaxPool2d" into "maxpool2d".
std::string plain_name(std::string_view name) {
  name = name.substr(name.rfind(':') + 1);
  std::string plain;
  for (const unsigned char c : name.substr(0, name.find('.'))) {
    if (c != '_') plain += static_cast<char>(std::tolower(c));
  }
  return plain;
}

bool has_parameter(const Node& node, const char* name) { return node.op && node.op->find(name) >= 0; }
bool has_tensor(const Node& node, const char* name) {
  return has_parameter(node, name) && !node.input(name).is_none();
}

// One module's first call, without the calls inside it.
struct OwnWork {
  OwnWork(const ModuleTree& tree, size_t index) : module(tree.modules[index]), model(tree.model) {
    const auto [source, call] = tree.first_call_of(index);
    if (!source && index > 0) return;
    const CallGraph& graph = source ? *source : tree.main_graph();
    if (source) boundary = source->boundary_of(call);
    const size_t end = source ? graph.calls[call].end : graph.graph.nodes.size();
    for (size_t i = source ? graph.calls[call].begin : 0; i < end; ++i) {
      const Node& node = graph.graph.nodes[i];
      if (node.module == module.path && !is_bookkeeping(node)) nodes.push_back(&node);
    }
  }

  const Node* find(FunctionRef<bool(const Node&)> test) const {
    const auto found = std::ranges::find_if(nodes, [&](const Node* node) { return node->op && test(*node); });
    return found == nodes.end() ? nullptr : *found;
  }
  const Node* find(std::string_view prefix) const {
    return find([&](const Node& node) { return plain_name(node.op->name).starts_with(prefix); });
  }
  const Node* batch_norm() const {
    return find([](const Node& node) { return has_parameter(node, "running_mean"); });
  }
  const Node* convolution() const {
    return find(
        [](const Node& node) { return has_parameter(node, "groups") && has_parameter(node, "weight"); });
  }
  const Weight* weight(std::string_view name) const {
    for (const size_t i : module.weights) {
      if (last_name(model.weights[i].name) == name) return &model.weights[i];
    }
    return nullptr;
  }

  const TreeModule& module;
  const Exported& model;
  std::vector<const Node*> nodes;
  Boundary boundary;
};

bool are_numbered(const std::vector<std::string_view>& names) {
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] != std::to_string(i)) return false;
  }
  return !names.empty();
}

bool is_transposed(const Node& convolution) {
  return has_parameter(convolution, "transposed") ? convolution.input("transposed").as<bool>()
                                                  : has_parameter(convolution, "output_padding");
}

// The layer that a module's operators suggest, and the word that the name of a class derived from it has.
std::pair<std::string, std::string_view> layer_of_operators(const OwnWork& work) {
  if (const Node* norm = work.batch_norm(); norm && work.weight("running_mean")) {
    const int64_t dims = std::max<int64_t>(norm->input("input").get<Tensor>().dim() - 2, 1);
    return {format("{}Norm{}d", has_parameter(*norm, "use_input_stats") ? "Instance" : "Batch", dims), ""};
  }
  if (work.find("dropout") && work.nodes.size() == 1) return {"Dropout", "Dropout"};
  if (!work.weight("weight")) return {};
  if (const Node* convolution = work.convolution()) {
    const int64_t dims = convolution->input("weight").get<Tensor>().dim() - 2;
    return {format("Conv{}{}d", is_transposed(*convolution) ? "Transpose" : "", dims), "Conv"};
  }
  for (const char* layer : {"Linear", "LayerNorm", "GroupNorm", "Embedding"}) {
    if (work.find([&](const Node& node) { return plain_name(node.op->name) == plain_name(layer); }))
      return {layer, layer};
  }
  return {};
}

class OptionReader {
 public:
  explicit OptionReader(const OwnWork& work) : work_(work), layer_(work.module.layer) {}

  std::optional<std::map<std::string, Value>> read() && {
    bool is_known = false;
    if (layer_ == "Linear")
      is_known = read_linear();
    else if (layer_.starts_with("Conv"))
      is_known = read_convolution();
    else if (layer_.starts_with("BatchNorm") || layer_.starts_with("InstanceNorm"))
      is_known = read_batch_norm();
    else
      is_known = read_one_operator();
    return is_known ? std::optional(std::move(options_)) : std::nullopt;
  }

 private:
  // Most options have the names of the operator's parameters.
  bool copy_arguments(const Node& node) {
    bool are_all_constant = true;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Parameter& parameter = node.op->parameters[i];
      if (parameter.type == Type::tensor || parameter.type == Type::tensors) continue;
      are_all_constant = are_all_constant && is_constant(node.inputs[i]);
      const bool is_empty = node.inputs[i].is<SizeList>() && node.inputs[i].get<SizeList>().empty();
      options_[std::string(parameter.name)] = is_empty ? Value() : node.inputs[i];
    }
    return are_all_constant;
  }

  // A quantized weight's shape is not the layer's, so the sizes come from the call's operator.
  bool read_linear() {
    const Node* linear = work_.find([](const Node& node) { return node.op->name == "aten::linear"; });
    const Weight* stored = work_.weight("weight");
    if (!linear && !stored) return false;
    const Tensor& weight = linear ? linear->input("weight").get<Tensor>() : stored->tensor;
    if (weight.dim() != 2) return false;
    options_ = {{"in_features", weight.size(1)},
                {"out_features", weight.size(0)},
                {"bias", work_.weight("bias") != nullptr}};
    return true;
  }

  bool read_convolution() {
    const Node* node = work_.convolution();
    if (!node || !copy_arguments(*node)) return false;
    const Shape& shape = node->input("weight").get<Tensor>().shape();
    const int64_t columns = shape[1] * node->input("groups").as<int64_t>();
    options_["in_channels"] = is_transposed(*node) ? shape[0] : columns;
    options_["out_channels"] = is_transposed(*node) ? columns : shape[0];
    options_["kernel_size"] = Shape(shape.begin() + 2, shape.end());
    options_["bias"] = has_tensor(*node, "bias");
    const Node* pad = work_.find("pad");
    if (!pad) return symbol_of(node->input("input")) == argument_symbol() || work_.find(&is_quantizer);
    if (!has_parameter(*pad, "mode") || !is_constant(pad->input("pad"))) return false;
    // The operator takes the padding before and after each dimension, starting with the last dimension.
    const Shape amounts = pad->input("pad").as<Shape>();
    Shape padding;
    for (int64_t i = amounts.size() - 2; i >= 0; i -= 2) {
      if (amounts[i] != amounts[i + 1]) return false;
      padding.push_back(amounts[i]);
    }
    options_["padding"] = padding;
    options_["padding_mode"] = pad->input("mode");
    return pad->input("mode").get<std::string>() != "constant";
  }

  Symbol argument_symbol() const {
    return work_.boundary.arguments.empty() ? kNoSymbol : symbol_of(work_.boundary.arguments[0]);
  }

  bool read_batch_norm() {
    const Node* node = work_.batch_norm();
    if (!node || !copy_arguments(*node)) return false;
    options_.erase("training");
    // In eval mode, a batch norm that keeps a cumulative average passes a momentum of 0.
    if (options_["momentum"].as<double>() == 0) options_["momentum"] = Value();
    options_["num_features"] = node->input("input").get<Tensor>().size(1);
    options_["affine"] = has_tensor(*node, "weight");
    options_["bias"] = has_tensor(*node, "bias") || !has_tensor(*node, "weight");
    options_["track_running_stats"] = work_.weight("running_mean") != nullptr;
    return true;
  }

  bool read_one_operator() {
    std::string wanted = plain_name(layer_);
    if (layer_ == "Dropout2d" || layer_ == "Dropout3d") wanted = "featuredropout";
    if (layer_ == "ReLU6") wanted = "hardtanh";
    const Node* node = work_.find([&](const Node& own) {
      const std::string name = plain_name(own.op->name);
      return name == wanted || name == "native" + wanted;
    });
    if (!node || !copy_arguments(*node)) return false;
    options_["inplace"] = writes(*node);
    if (!has_parameter(*node, "weight")) return work_.nodes.size() == 1;

    const bool has_weight = has_tensor(*node, "weight");
    options_["affine"] = options_["elementwise_affine"] = has_weight;
    options_["bias"] = has_tensor(*node, "bias") || !has_weight;
    if (layer_ == "GroupNorm") options_["num_channels"] = node->input("input").get<Tensor>().size(1);
    if (layer_ == "PReLU") options_["num_parameters"] = node->input("weight").get<Tensor>().numel();
    if (layer_ == "Embedding") {
      const auto& table = node->input("weight").get<Tensor>();
      options_["num_embeddings"] = table.size(0);
      options_["embedding_dim"] = table.size(1);
      if (options_["padding_idx"].as<int64_t>() < 0) options_["padding_idx"] = Value();
      return !work_.find("embeddingrenorm");
    }
    return layer_ == "LayerNorm" || layer_ == "RMSNorm" || layer_ == "PReLU" ||
           options_.contains("num_groups");
  }

  const OwnWork& work_;
  const std::string& layer_;
  std::map<std::string, Value> options_;
};

}  // namespace

std::string infer_layer(const ModuleTree& tree, size_t module) {
  const TreeModule& own = tree.modules[module];
  const std::string_view name = last_name(own.type);
  if (own.type.starts_with("torch.nn.modules.") && name != "Module") return std::string(name);

  const OwnWork work(tree, module);
  std::vector<std::string_view> names;
  for (const size_t child : own.children) names.push_back(last_name(tree.modules[child].path));
  if (are_numbered(names)) {
    if (!own.is_called) return "ModuleList";
    // Each child of a Sequential takes one tensor.
    const auto takes_one = [&](size_t child) {
      const auto [source, call] = tree.first_call_of(child);
      return source ? source->boundary_of(call).arguments.size() == 1 : tree.modules[child].leaves_no_trace();
    };
    return work.nodes.empty() && std::ranges::all_of(own.children, takes_one) ? "Sequential" : "ModuleList";
  }
  for (const size_t weight : own.weights) names.push_back(last_name(tree.model.weights[weight].name));
  if (!own.is_called && own.children.empty() && are_numbered(names)) return "ParameterList";
  if (module == 0) return "";
  if (!own.is_called && own.has_called_parts && own.weights.empty()) return "ModuleDict";
  const auto [layer, word] = layer_of_operators(work);
  return own.type.empty() || name.find(word) != std::string_view::npos ? layer : "";
}

LayerOptions options_of_layer(const ModuleTree& tree, size_t module) {
  const OwnWork work(tree, module);
  if (work.module.layer.empty() || module == 0) return {};
  std::optional<std::map<std::string, Value>> values = OptionReader(work).read();
  if (!values) return {};
  // Without a class, only a module of one operator is surely no more than the layer.
  const bool is_only_layer = !work.module.type.empty() || work.nodes.size() == 1;
  const auto is_borrowing = [&](const Node& node) {
    return has_tensor(node, "weight") && !work.weight("weight");
  };
  return {std::move(*values), work.module.is_leaf_layer() && is_only_layer && !work.find(&is_quantizer) &&
                                  !work.find(is_borrowing)};
}

}  // namespace taper::detail
