#include "lora/adapters.h"

#include <taper/nn.h>
#include <taper/ops.h>

#include <cmath>

#include "formats/containers/json.h"
#include "formats/containers/json_writer.h"
#include "graph/node_builder.h"
#include "graph/pass.h"
#include "runtime/editing.h"
#include "runtime/weight_editing.h"

namespace taper::lora {
namespace {

constexpr const char* kSettingsFile = "taper/lora.json";
constexpr int64_t kSettingsVersion = 1;

void write_settings(Exported& model, const Adapters& adapters) {
  JsonObject layers;
  for (const auto& [name, adapter] : adapters) {
    const Options& options = adapter.options;
    layers.add(name, JsonObject()
                         .add("alpha", options.alpha)
                         .add("dropout", options.dropout)
                         .add("use_rslora", options.use_rslora));
  }
  model.extra_files[kSettingsFile] =
      JsonObject().add("version", kSettingsVersion).add("layers", layers).text();
}

// Returns the indices of a layer's A and B among the weights. A layer that was replaced has lost them.
std::optional<std::pair<size_t, size_t>> find_parameters(const Exported& model, const std::string& layer) {
  for (const LayerKind kind : {LayerKind::linear, LayerKind::embedding}) {
    const std::optional<size_t> down = find_weight(model, down_name(layer, kind));
    const std::optional<size_t> up = find_weight(model, up_name(layer, kind));
    if (down && up) return std::pair(*down, *up);
  }
  return std::nullopt;
}

// Appends the nodes of an adapter for one call of its layer to model.graph.
class AdapterBuilder {
 public:
  // `base` is the layer's matmul, convolution or lookup. `training` is the flag that dropout gets.
  AdapterBuilder(Exported& model, const std::string& layer, const Site& site, Node base, bool training)
      : model_(model),
        graph_(model.graph),
        layer_(layer),
        site_(site),
        base_(std::move(base)),
        training_(training) {}

  // The graph's last node must give the layer's result. Its readers will get the sum instead.
  void build(const Adapter& adapter, const Tensor& down, const Tensor& up) {
    const Tensor sum = graph_.nodes.back().result();
    const uint64_t dynamic_dims = sum.impl_().dynamic_dims;
    const Tensor unadapted = graph_.add_tensor(sum, dynamic_dims);
    graph_.nodes.back().outputs = {unadapted};

    Tensor x = site_.input;
    if (adapter.options.dropout > 0 && site_.use.kind != LayerKind::embedding) {
      enter(kDropoutModule, "dropout.Dropout");
      x = append_call(
          nodes::dropout{.input = cast(x, down.dtype()), .p = adapter.options.dropout, .train = training_},
          x.impl_().dynamic_dims);
    }
    const std::string type = up.dim() == 2 ? "linear.Linear" : format("conv.Conv{}d", up.dim() - 2);
    enter(kDownModule, type);
    Tensor hidden = project_down(x, in_layers_grad_mode(down), dynamic_dims);
    // Scaling the few hidden values costs far less than scaling the update, in both passes.
    enter(kUpModule, type);
    hidden = append_call(nodes::mul_Tensor{.self = hidden, .other = wrap(adapter.scale())}, dynamic_dims);
    const Tensor update = cast(project_up(hidden, in_layers_grad_mode(up), dynamic_dims), sum.dtype());

    module_ = base_.module;
    call_ = base_.call;
    append_call(nodes::add_Tensor{.self = unadapted, .other = update}, dynamic_dims);
    graph_.nodes.back().outputs = {sum};
  }

 private:
  // Starts a call of one of the adapter's modules, and adds that module to the model's tree.
  void enter(const char* child, const std::string& type) {
    module_ = layer_ + child;
    std::vector<ModuleRecord>& records = model_.modules;
    if (std::ranges::count(records, module_, &ModuleRecord::path) == 0) {
      const auto is_in_layer = [&](const ModuleRecord& record) { return is_inside(record.path, layer_); };
      const auto last = std::find_if(records.rbegin(), records.rend(), is_in_layer);
      records.insert(last == records.rend() ? records.end() : last.base(),
                     {module_, "torch.nn.modules." + type});
    }
    if (base_.call < 0) return;
    call_ = static_cast<int32_t>(model_.calls.size());
    model_.calls.push_back({module_, base_.call});
  }

  Tensor append(Node node, uint64_t dynamic_dims) {
    node.call = call_;
    node.is_exact = base_.is_exact;
    node.autocast = std::nullopt;
    return append_node(graph_, std::move(node), dynamic_dims, module_);
  }

  Tensor in_layers_grad_mode(const Tensor& parameter) {
    return site_.is_detached ? append_call(nodes::detach{.self = parameter}, 0) : parameter;
  }

  template <class Call>
  Tensor append_call(const Call& arguments, uint64_t dynamic_dims) {
    return append(make_node(arguments), dynamic_dims);
  }

  Tensor cast(const Tensor& t, DType dtype) {
    if (t.dtype() == dtype) return t;
    return append_call(nodes::to_dtype{.self = t, .dtype = dtype}, t.impl_().dynamic_dims);
  }

  // A convolution or a lookup is the layer's own with another weight, so it has the same options.
  Tensor project_down(const Tensor& input, const Tensor& down, uint64_t dynamic_dims) {
    Node node = base_;
    if (site_.use.kind == LayerKind::embedding) {
      node.input("weight") = append_call(nodes::t{.self = down}, 0);
      return append(std::move(node), dynamic_dims);
    }
    const Tensor x = cast(input, down.dtype());
    if (site_.use.kind == LayerKind::linear)
      return append_call(nodes::linear{.input = x, .weight = down}, dynamic_dims);
    node.input("input") = x;
    node.input("weight") = down;
    if (node.op->find("bias") >= 0) node.input("bias") = Value();
    return append(std::move(node), dynamic_dims);
  }

  Tensor project_up(const Tensor& hidden, const Tensor& up, uint64_t dynamic_dims) {
    if (up.dim() == 3) return append_call(nodes::conv1d{.input = hidden, .weight = up}, dynamic_dims);
    if (up.dim() == 4) return append_call(nodes::conv2d{.input = hidden, .weight = up}, dynamic_dims);
    if (up.dim() == 5) return append_call(nodes::conv3d{.input = hidden, .weight = up}, dynamic_dims);
    return append_call(nodes::linear{.input = hidden, .weight = up}, dynamic_dims);
  }

  Exported& model_;
  Graph& graph_;
  const std::string& layer_;
  const Site& site_;
  Node base_;
  bool training_;
  // The module and the call that the next node is in.
  std::string module_;
  int32_t call_ = -1;
};

void insert_adapter_nodes(Exported& model, const Adapters& adapters, bool training) {
  const BaseLayers layers = find_base_layers(model);
  std::map<size_t, std::pair<const Adapters::value_type*, const Site*>> by_last_node;
  for (const Adapters::value_type& entry : adapters) {
    const auto layer = layers.find(entry.first);
    if (layer == layers.end()) continue;  // Only the other mode runs it.
    for (const Site& site : layer->second.sites) by_last_node[site.last] = {&entry, &site};
  }
  Graph& graph = model.graph;
  const std::vector<Node> old_nodes = std::exchange(graph.nodes, {});
  for (size_t i = 0; i < old_nodes.size(); ++i) {
    graph.nodes.push_back(old_nodes[i]);
    const auto found = by_last_node.find(i);
    if (found == by_last_node.end()) continue;
    const auto& [name, adapter] = *found->second.first;
    const Site& site = *found->second.second;
    const auto [down, up] = *find_parameters(model, name);
    AdapterBuilder(model, name, site, old_nodes[site.use.node], training)
        .build(adapter, graph.inputs[down].get<Tensor>(), graph.inputs[up].get<Tensor>());
  }
}

// An adapter's gradient is lost wherever that of its layer's weight is.
void extend_lost_gradients(LostGradients& lost, const std::string& weight, const std::string& parameter) {
  if (lost.names.contains(weight)) lost.names.insert(parameter);
}

void remove_adapter_nodes(Graph& graph, const Adapters& adapters) {
  std::vector<bool> is_update(graph.symbol_count());
  Values replacements(graph.symbol_count());
  std::vector<Node> kept;
  const auto reads_update = [&](const auto& values) {
    bool found = false;
    for_symbols(values, [&](Symbol symbol) { found = found || is_update[symbol]; });
    return found;
  };
  constexpr const char* kChanged =
      "the adapters' nodes have been changed since they were added, so they cannot be told from the model's "
      "own";
  for (Node& node : graph.nodes) {
    if (is_adapter_module(node.module) && adapters.contains(parent_of(node.module))) {
      for_symbols(node.outputs, [&](Symbol symbol) { is_update[symbol] = true; });
      continue;
    }
    substitute_all(node.inputs, replacements);
    if (!reads_update(node.inputs)) {
      kept.push_back(std::move(node));
      continue;
    }
    check(calls<nodes::add_Tensor>(node) && !reads_update(self_of(node)), kChanged);
    replacements[symbol_of(node.result())] = self_of(node);
    graph.pinned[symbol_of(self_of(node))] = graph.pinned[symbol_of(node.result())];
  }
  check(!reads_update(graph.outputs), kChanged);
  substitute_all(graph.outputs, replacements);
  graph.nodes = std::move(kept);
}

}  // namespace

double Adapter::scale() const {
  const auto rank = static_cast<double>(options.rank);
  return options.alpha / (options.use_rslora ? std::sqrt(rank) : rank);
}

std::string down_name(const std::string& layer, LayerKind kind) {
  return layer + (kind == LayerKind::embedding ? ".lora_embedding_A" : ".lora_A.weight");
}

std::string up_name(const std::string& layer, LayerKind kind) {
  return layer + (kind == LayerKind::embedding ? ".lora_embedding_B" : ".lora_B.weight");
}

void check_options(const Options& options) {
  check(options.rank > 0, "the rank must be positive, not {}", options.rank);
  check(std::isfinite(options.alpha), "alpha must be finite, not {}", options.alpha);
  check(options.dropout >= 0 && options.dropout <= 1, "dropout must be between 0 and 1, not {}",
        options.dropout);
}

Adapter zero_adapter(const BaseLayer& layer, const Options& options) {
  // An update in 16 bits would lose most of an optimizer's steps.
  const DType dtype = is_half(layer.dtype) ? DType::float32 : layer.dtype;
  const Shape& shape = layer.shape;
  if (layer.kind == LayerKind::embedding)
    return {options, zeros({options.rank, shape[0]}, dtype), zeros({shape[1], options.rank}, dtype)};
  Shape down = shape;
  down[0] = options.rank;
  Shape up{shape[0], options.rank};
  while (up.size() < shape.size()) up.push_back(1);
  return {options, zeros(down, dtype), zeros(up, dtype)};
}

Adapter new_adapter(const BaseLayer& layer, const Options& options) {
  Adapter adapter = zero_adapter(layer, options);
  if (layer.kind == LayerKind::embedding)
    nn::init::normal_(adapter.up);
  else
    nn::init::kaiming_uniform_(adapter.down, std::sqrt(5.0));
  return adapter;
}

Adapters adapters_of(const Exported& model) {
  const auto file = model.extra_files.find(kSettingsFile);
  if (file == model.extra_files.end()) return {};
  return with_error_context(kSettingsFile, [&] {
    const JsonDocument document(file->second);
    const int64_t version = document.root()["version"].integer();
    check(version == kSettingsVersion, "it has version {}, and this Taper reads version {}", version,
          kSettingsVersion);
    Adapters adapters;
    for (const Json& entry : document.root()["layers"].members()) {
      const std::string name(entry.name());
      const auto parameters = find_parameters(model, name);
      if (!parameters) continue;
      const Tensor& down = model.weights[parameters->first].tensor;
      const Options options{down.size(0), entry["alpha"].real(), entry["dropout"].real(),
                            entry["use_rslora"].boolean()};
      check_options(options);
      adapters[name] = {options, down, model.weights[parameters->second].tensor};
    }
    return adapters;
  });
}

void insert_adapters(Exported& model, const BaseLayers& layers, const Adapters& adapters) {
  Adapters all = adapters_of(model);
  if (all.empty()) {
    for (Weight& weight : model.weights) weight.is_frozen = true;
  }
  for (const auto& [name, adapter] : adapters) {
    check(!find_parameters(model, name), "'{}' has an adapter already. Call merge() or remove() first", name);
    const BaseLayer& layer = layers.at(name);
    const std::string weight = model.weights[layer.weight].name;
    for (const auto& [parameter, tensor] : {std::pair(down_name(name, layer.kind), adapter.down),
                                            std::pair(up_name(name, layer.kind), adapter.up)}) {
      add_weight(model, {parameter, Weight::Kind::parameter, tensor});
      extend_lost_gradients(model.lost_gradients, weight, parameter);
      if (model.training) extend_lost_gradients(model.training->lost_gradients, weight, parameter);
    }
    all[name] = adapter;
  }
  for_each_mode(model, [&](bool training) {
    run_pass(model.graph, "insert_adapters",
             [&](Graph&) { insert_adapter_nodes(model, adapters, training || model.is_training); });
  });
  write_settings(model, all);
}

void remove_adapters(Exported& model) {
  const Adapters adapters = adapters_of(model);
  for_each_mode(model, [&](bool) {
    run_pass(model.graph, "remove_adapters", [&](Graph& graph) { remove_adapter_nodes(graph, adapters); });
  });
  const std::vector<bool> is_read = find_read_weights(model);
  std::set<size_t> parameters;
  for (const auto& [name, adapter] : adapters) {
    const auto [down, up] = *find_parameters(model, name);
    check(!is_read[down] && !is_read[up], "the adapter of '{}' is read outside its layer", name);
    parameters.insert({down, up});
  }
  remove_weights(model, [&](size_t i) { return parameters.contains(i); });
  std::erase_if(model.modules, [&](const ModuleRecord& record) {
    return is_adapter_module(record.path) && adapters.contains(parent_of(record.path));
  });
  // The adapters may have been all that the model records as trainable.
  if (std::ranges::none_of(model.weights, &Weight::is_trainable)) {
    for (Weight& weight : model.weights) weight.is_frozen = false;
  }
  model.extra_files.erase(kSettingsFile);
}

}  // namespace taper::lora
