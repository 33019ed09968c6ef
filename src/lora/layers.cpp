#include "lora/layers.h"

#include "graph/node_builder.h"
#include "quantization/rewriting.h"
#include "runtime/weight_editing.h"

namespace taper::lora {
namespace {

constexpr std::string_view kAllLinear = "all-linear";

// How a graph gets from a stored weight to the matrix that a node reads.
struct WeightPath {
  std::optional<size_t> weight;  // It is empty if the matrix depends on the model's inputs.
  bool is_stored = true;
  bool is_transposed = false;
  bool is_quantized = false;
  bool is_detached = false;
};

bool transposes_matrix(const Node& node) {
  if (node.result().dim() != 2) return false;
  const auto is_last = [](Size dim) { return wrap_dim(dim.value(), 2) == 1; };
  if (const auto permute = match<nodes::permute>(node)) return is_last(permute->dims[0]);
  if (const auto swap = match<nodes::transpose_int>(node)) return is_last(swap->dim0) != is_last(swap->dim1);
  return calls<nodes::t>(node) || node.op->name == "aten::numpy_T" || node.op->name == "aten::mT";
}

class LayerFinder {
 public:
  explicit LayerFinder(const Exported& model) : model_(model), graph_(model.graph), constants_(model) {
    for (size_t i = 0; i < model.weights.size(); ++i) weights_[symbol_of(graph_.inputs[i])] = i;
    for (const Node& node : graph_.nodes) called_.insert(node.module);
  }

  BaseLayers find() && {
    for (size_t i = 0; i < graph_.nodes.size(); ++i) {
      if (is_adapter_module(graph_.nodes[i].module)) continue;
      if (const std::optional<WeightUse> use = match_weight_use(graph_, i, constants_)) add_use(*use);
    }
    return std::move(layers_);
  }

 private:
  WeightPath trace(const Tensor& matrix) const {
    WeightPath path;
    Tensor t = matrix;
    while (const Node* node = constants_.producer(t)) {
      if (!node->op || !has_one_tensor_result(*node)) break;
      if (transposes_matrix(*node)) {
        path.is_transposed = !path.is_transposed;
      } else if (calls<nodes::detach>(node)) {
        path.is_detached = true;
      } else if (node->op->name.find("::dequantize_") != std::string_view::npos) {
        path.is_quantized = true;
      } else if (!calls<nodes::alias>(node)) {
        path.is_quantized = path.is_quantized || calls<nodes::fake_quantize_weight>(node);
        break;
      }
      t = self_tensor(*node);
    }
    if (const auto stored = weights_.find(symbol_of(t)); stored != weights_.end()) {
      path.weight = stored->second;
    } else if (const Weight* source = constants_.source_of(t)) {
      path.weight = static_cast<size_t>(source - model_.weights.data());
      path.is_stored = false;
    }
    return path;
  }

  // Returns the column scales that the node multiplies by, if that is all it does.
  Tensor column_scales_of(const Node* node) const {
    const auto product = match<nodes::mul_Tensor>(node);
    const auto found = product ? weights_.find(symbol_of(product->other)) : weights_.end();
    if (found == weights_.end()) return {};
    const std::string leaf = leaf_of(model_.weights[found->second].name);
    return leaf.find(kBalanceSuffix) != std::string::npos ? product->other : Tensor();
  }

  // Steps over the nodes that quantization put around the layer's own.
  void widen_to_float_layer(Site& site) const {
    if (site.use.kind == LayerKind::embedding) {
      const Node* next = site.last + 1 < graph_.nodes.size() ? &graph_.nodes[site.last + 1] : nullptr;
      const Tensor scales = column_scales_of(next);
      if (!scales.defined() || symbol_of(self_of(*next)) != symbol_of(graph_.nodes[site.last].result()))
        return;
      site.column_scales = scales;
      ++site.last;
      return;
    }
    const Node* node = constants_.producer(site.input);
    if (const auto groups = match<nodes::fake_quantize_groups>(node)) {
      site.input = groups->self;
      site.column_scales = groups->factors;
      return;
    }
    if (calls<nodes::fake_quantize_rows, nodes::fake_quantize_per_tensor_affine>(node)) {
      site.input = self_tensor(*node);
      node = constants_.producer(site.input);
    }
    // The layer before this one may be an embedding, whose own scales must stay.
    if (!node || node->module != graph_.nodes[site.last].module) return;
    site.column_scales = column_scales_of(node);
    if (site.column_scales.defined()) site.input = self_tensor(*node);
  }

  void add_use(const WeightUse& use) {
    const Node& node = graph_.nodes[use.node];
    const WeightPath path = trace(use.matrix);
    const bool is_convolution = use.kind == LayerKind::convolution;
    if (!path.weight || !is_floating_point(use.matrix.dtype()) || use.matrix.numel() == 0 ||
        (is_convolution ? use.matrix.dim() < 3 || use.matrix.dim() > 5 : use.matrix.dim() != 2))
      return;
    const std::string& weight_name = model_.weights[*path.weight].name;
    const std::string owner = parent_of(weight_name);
    const bool is_borrowed = path.is_stored && weight_name.ends_with(".weight") && owner != node.module &&
                             (node.module.empty() || is_inside(owner, node.module));
    if (is_borrowed && called_.contains(owner)) return;  // It is a tied weight, and no layer of its own.

    const Shape& shape = use.matrix.shape();
    BaseLayer found{.kind = use.kind,
                    .shape = use.is_transposed ? Shape{shape[1], shape[0]} : shape,
                    .dtype = use.matrix.dtype(),
                    .weight = *path.weight,
                    .is_stored = path.is_stored,
                    .is_stored_transposed = path.is_transposed != use.is_transposed,
                    .is_quantized = path.is_quantized,
                    .is_uncalled = is_borrowed};
    BaseLayer& layer = layers_.try_emplace(is_borrowed ? owner : node.module, found).first->second;
    if (layer.weight != found.weight || layer.kind != found.kind || layer.shape != found.shape ||
        layer.is_stored_transposed != found.is_stored_transposed)
      layer.refusal = "it multiplies by several weights";
    if (!path.is_stored && is_part_of_weight(use.matrix, *path.weight))
      layer.refusal = "it multiplies by parts of its weight, as attention between two sequences does";
    if (is_convolution && (!is_constant(node.input("groups")) || node.input("groups").as<int64_t>() != 1))
      layer.refusal = "it is a convolution in groups";

    Site site{use, node.input(use.input).get<Tensor>(), Tensor(), use.node, path.is_detached};
    if (path.is_quantized) widen_to_float_layer(site);
    layer.sites.push_back(std::move(site));
  }

  bool is_part_of_weight(const Tensor& matrix, size_t weight) const {
    return matrix.numel() < model_.weights[weight].tensor.numel();
  }

  const Exported& model_;
  const Graph& graph_;
  ConstantValues constants_;
  std::map<Symbol, size_t> weights_;  // The index of the weight that each of the graph's first inputs is.
  std::set<std::string> called_;      // The modules that have nodes of their own.
  BaseLayers layers_;
};

// The head of a text model is the layer that runs last, if that is a child of the model itself.
std::string head_of(const BaseLayers& layers) {
  const auto is_embedding = [](const auto& entry) { return entry.second.kind == LayerKind::embedding; };
  if (std::ranges::none_of(layers, is_embedding)) return "";
  const auto position = [](const auto& entry) { return entry.second.sites.back().last; };
  const std::string& last = std::ranges::max_element(layers, {}, position)->first;
  return parent_of(last).empty() ? last : "";
}

std::set<std::string> all_linear_layers(const BaseLayers& layers) {
  const std::string head = head_of(layers);
  std::set<std::string> names;
  for (const auto& [name, layer] : layers) {
    if (layer.kind == LayerKind::linear && layer.refusal.empty() && !name.empty() && name != head)
      names.insert(name);
  }
  return names;
}

// Lists the last parts of the layers' names, for an error message.
std::string describe_targets(const BaseLayers& layers) {
  constexpr size_t kMaxShown = 20;
  std::set<std::string> leaves;
  for (const auto& [name, layer] : layers) {
    if (layer.refusal.empty() && !name.empty() && leaves.size() < kMaxShown) leaves.insert(leaf_of(name));
  }
  if (leaves.empty()) return "No module of this model can take an adapter";
  return "The layers that can take an adapter have names that end in: " + join(leaves);
}

}  // namespace

std::string parent_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return std::string(name.substr(0, dot == std::string_view::npos ? 0 : dot));
}

std::string leaf_of(std::string_view name) { return std::string(name.substr(name.rfind('.') + 1)); }

std::optional<size_t> find_weight(const Exported& model, std::string_view name) {
  const auto found = std::ranges::find(model.weights, name, &Weight::name);
  return found == model.weights.end() ? std::nullopt : std::optional<size_t>(found - model.weights.begin());
}

BaseLayers find_base_layers(const Exported& model) { return LayerFinder(model).find(); }

BaseLayers find_base_layers_in_any_mode(Exported& model) {
  BaseLayers layers;
  for_each_mode(model, [&](bool) {
    for (const auto& [name, layer] : find_base_layers(model)) {
      BaseLayer& known = layers.try_emplace(name, layer).first->second;
      if (known.refusal.empty()) known.refusal = layer.refusal;
      if (known.shape != layer.shape) known.refusal = "it has another weight in training mode";
    }
  });
  return layers;
}

std::set<std::string> module_names(const Exported& model) {
  std::set<std::string> names;
  const auto note = [&](std::string name) {
    while (!name.empty() && names.insert(name).second) name = parent_of(name);
  };
  for (const Node& node : model.graph.nodes) note(node.module);
  for (const Weight& weight : model.weights) note(parent_of(weight.name));
  if (model.training) {
    for (const Node& node : model.training->graph.nodes) note(node.module);
  }
  std::erase_if(names, is_adapter_module);
  return names;
}

bool matches_target(std::string_view name, std::string_view target) {
  return name.ends_with(target) &&
         (name.size() == target.size() || name[name.size() - target.size() - 1] == '.');
}

const BaseLayer& adaptable_layer(const BaseLayers& layers, const std::string& name) {
  const auto found = layers.find(name);
  if (found == layers.end()) {
    fail(
        "'{}' cannot take an adapter: it is not a linear layer, a convolution or an embedding that the model "
        "calls outside control flow. {}",
        name, describe_targets(layers));
  }
  check(found->second.refusal.empty(), "'{}' cannot take an adapter: {}. Leave it out of the targets", name,
        found->second.refusal);
  return found->second;
}

std::set<std::string> choose_layers(const Exported& model, const BaseLayers& layers,
                                    const std::vector<std::string>& targets) {
  check(!targets.empty(), "no targets were given. {}", describe_targets(layers));
  const std::set<std::string> modules = module_names(model);
  std::set<std::string> chosen;
  for (const std::string& target : targets) {
    std::set<std::string> names = target == kAllLinear ? all_linear_layers(layers) : std::set<std::string>();
    for (const std::string& name : modules) {
      if (matches_target(name, target)) names.insert(name);
    }
    check(!names.empty(), "no module's name ends in '{}'. {}", target, describe_targets(layers));
    chosen.merge(names);
  }
  // As in PEFT, a target that is an nn.MultiheadAttention stands for both of its projections.
  for (const auto& [name, layer] : layers) {
    if (layer.is_uncalled && layers.contains(parent_of(name)) && chosen.contains(parent_of(name)))
      chosen.insert(name);
  }
  for (const std::string& name : chosen) adaptable_layer(layers, name);
  return chosen;
}

}  // namespace taper::lora
