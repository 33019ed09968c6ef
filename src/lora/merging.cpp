#include "lora/merging.h"

#include <taper/ops.h>

#include <ranges>

#include "compiler/passes/passes.h"
#include "graph/node_builder.h"
#include "graph/pass.h"
#include "quantization/rewriting.h"
#include "runtime/editing.h"
#include "runtime/weight_editing.h"

namespace taper::lora {
namespace {

DType wide_type(DType dtype) { return is_half(dtype) ? DType::float32 : dtype; }

// Calls `body` once for each of the named layers, while model.graph is a graph that runs the layer.
void for_each_layer(Exported& model, const std::set<std::string>& names,
                    FunctionRef<void(const std::string&, const BaseLayer&, const ConstantValues&)> body) {
  std::set<std::string> left = names;
  for_each_mode(model, [&](bool) {
    if (left.empty()) return;
    const ConstantValues constants(model);
    for (const auto& [name, layer] : find_base_layers(model)) {
      if (left.erase(name) == 0) continue;
      const Site& site = layer.sites[0];
      const auto product = match<nodes::addmm>(model.graph.nodes[site.use.node]);
      const bool is_scaled = product && (!is_constant(product->alpha) || product->alpha.to<double>() != 1);
      check(layer.is_stored && layer.refusal.empty() && !is_scaled && constants.source_of(site.use.matrix),
            "the weight of '{}' cannot be replaced, because the model computes or writes it, as weight norm "
            "and "
            "quantization-aware training do. Keep the adapters unmerged",
            name);
      body(name, layer, constants);
    }
  });
  check(left.empty(), "the model does not call a layer '{}'", left.empty() ? "" : *left.begin());
}

// Makes the layers read new weights, and then gives those the places and names of the old ones.
class WeightReplacer {
 public:
  WeightReplacer(Exported& model, const Matrices& matrices, bool dequantize)
      : model_(model), old_count_(model.weights.size()), was_read_(find_read_weights(model)) {
    std::set<std::string> names;
    for (const auto& [name, matrix] : matrices) names.insert(name);
    std::vector<Weight> added;
    for_each_layer(model, names, [&](const std::string& name, const BaseLayer& layer, const auto& constants) {
      const Weight& old = model.weights[layer.weight];
      const std::string weight_name = name + "." + leaf_of(old.name);
      const Tensor& matrix = matrices.at(name);
      const bool is_quantized = layer.is_quantized && !dequantize;
      replaced_[name] = {old_count_ + added.size(), is_quantized,
                         layer.is_stored_transposed && !is_quantized};
      if (!is_quantized) {
        const Tensor stored = layer.is_stored_transposed ? matrix.t() : matrix;
        Weight weight = layer.is_quantized ? Weight{"", Weight::Kind::parameter, Tensor()} : old;
        weight.name = weight_name;
        weight.tensor = empty(stored.shape(), layer.dtype).copy_(stored);
        added.push_back(std::move(weight));
        return;
      }
      const Tensor& column_scales = layer.sites[0].column_scales;
      const Tensor balanced = column_scales.defined() ? matrix / constants.value_of(column_scales) : matrix;
      const auto [values, scales] = quantize_weight(balanced, 8);
      check(all(isfinite(scales)).item<bool>(), "the new weight of '{}' is not finite", name);
      added.push_back({weight_name, Weight::Kind::buffer, values});
      added.push_back({weight_name + kScaleSuffix, Weight::Kind::buffer, scales});
    });
    for (Weight& weight : added) add_weight(model, std::move(weight));
  }

  void run() {
    for_each_mode(model_, [&](bool) {
      run_pass(model_.graph, "replace_weights", [&](Graph& graph) {
        redirect_layers(graph);
        remove_dead_code(graph);
      });
    });
    take_over_names();
    drop_unread_weights(model_, was_read_);
  }

 private:
  struct Replacement {
    size_t weight;  // The scales of a quantized weight come next.
    bool is_quantized;
    bool is_transposed;
  };

  // Appends the nodes that turn the new weight into the matrix that the site reads.
  static Tensor read_weight(Graph& graph, const Replacement& replacement, const Site& site,
                            const Node& user) {
    Tensor matrix = graph.inputs[replacement.weight].get<Tensor>();
    const auto append = [&](Node node) {
      node.call = user.call;
      node.is_exact = user.is_exact;
      matrix = append_node(graph, std::move(node), 0, user.module);
    };
    if (replacement.is_quantized) {
      Node dequantization;
      set_dequantization(dequantization, {matrix, graph.inputs[replacement.weight + 1].get<Tensor>()},
                         site.use.matrix.dtype(), false);
      append(std::move(dequantization));
    }
    if (site.is_detached) append(make_node(nodes::detach{.self = matrix}));
    if (replacement.is_transposed != site.use.is_transposed) append(make_node(nodes::t{.self = matrix}));
    return matrix;
  }

  void redirect_layers(Graph& graph) const {
    const BaseLayers layers = find_base_layers(model_);
    std::map<size_t, std::pair<const Replacement*, const Site*>> by_node;
    for (const auto& [name, replacement] : replaced_) {
      const auto layer = layers.find(name);
      if (layer == layers.end()) continue;
      // A float layer also takes the place of the node that applied an embedding's column scales.
      for (const Site& site : layer->second.sites)
        by_node[replacement.is_quantized ? site.use.node : site.last] = {&replacement, &site};
    }
    const std::vector<Node> old_nodes = std::exchange(graph.nodes, {});
    for (size_t i = 0; i < old_nodes.size(); ++i) {
      const auto found = by_node.find(i);
      if (found == by_node.end()) {
        graph.nodes.push_back(old_nodes[i]);
        continue;
      }
      const auto [replacement, site] = found->second;
      Node node = old_nodes[site->use.node];
      node.outputs = old_nodes[i].outputs;
      node.input(site->use.weight) = read_weight(graph, *replacement, *site, node);
      if (!replacement->is_quantized) node.input(site->use.input) = site->input;
      // The new weight is one matrix, and no longer a batch of copies.
      if (const auto bmm = match<nodes::bmm>(node))
        set_call(node, nodes::matmul{.self = bmm->self, .other = bmm->mat2});
      graph.nodes.push_back(std::move(node));
    }
  }

  bool is_name_of_new_weight(const std::string& name) const {
    return std::ranges::count(std::span(model_.weights).subspan(old_count_), name, &Weight::name) > 0;
  }

  // Frees the name of an old weight that other layers still read. They read it under a tied name if it has
  // one, and otherwise it is named after the first of them.
  void hand_over(size_t old) {
    for (size_t twin = 0; twin < old_count_; ++twin) {
      const Weight& weight = model_.weights[twin];
      if (view_key(weight.tensor) != view_key(model_.weights[old].tensor) ||
          is_name_of_new_weight(weight.name))
        continue;
      for_each_mode(model_, [&](bool) {
        Graph& graph = model_.graph;
        Values table(graph.symbol_count());
        table[symbol_of(graph.inputs[old])] = graph.inputs[twin];
        for (Node& node : graph.nodes) substitute_all(node.inputs, table);
        substitute_all(graph.outputs, table);
      });
      return;
    }
    std::string& name = model_.weights[old].name;
    std::string renamed = name;
    if (const std::string reader = first_reader_of(old); !reader.empty())
      renamed = reader + "." + leaf_of(name);
    while (find_weight(model_, renamed)) renamed += "_shared";
    name = renamed;
  }

  // Returns the module of the first layer that reads the weight, or of the first node if no layer does.
  std::string first_reader_of(size_t weight) const {
    const Graph& graph = model_.graph;
    std::set<Symbol> derived{symbol_of(graph.inputs[weight])};
    for (const Node& node : graph.nodes) {
      bool is_reader = false;
      for_symbols(node.inputs, [&](Symbol symbol) { is_reader = is_reader || derived.contains(symbol); });
      if (!is_reader) continue;
      // Tied layers share one dequantization, which is in the module of whichever runs first.
      if (!calls<nodes::dequantize_per_channel, nodes::dequantize_int4>(node)) return node.module;
      derived.insert(symbol_of(node.result()));
    }
    return "";
  }

  // Parameters keep their order, which optimizers' saved states go by.
  void take_over_names() {
    const std::vector<bool> is_read = find_read_weights(model_);
    std::vector<std::pair<size_t, size_t>> moves;
    for (size_t added = old_count_; added < model_.weights.size(); ++added) {
      const size_t old = *find_weight(model_, model_.weights[added].name);
      if (old == added) continue;
      if (is_read[old]) hand_over(old);
      if (model_.weights[old].name == model_.weights[added].name) moves.emplace_back(added, old);
    }
    for (const auto& [added, old] : moves | std::views::reverse) {
      std::swap(model_.weights[old], model_.weights[added]);
      for_each_mode(model_, [&](bool) { std::swap(model_.graph.inputs[old], model_.graph.inputs[added]); });
      remove_weights(model_, [index = added](size_t i) { return i == index; });
    }
  }

  Exported& model_;
  size_t old_count_;  // The new weights come after so many.
  std::vector<bool> was_read_;
  std::map<std::string, Replacement> replaced_;
};

}  // namespace

Matrices read_matrices(Exported& model, const std::set<std::string>& names) {
  Matrices matrices;
  for_each_layer(model, names, [&](const std::string& name, const BaseLayer& layer, const auto& constants) {
    const Site& site = layer.sites[0];
    Tensor matrix = constants.value_of(site.use.matrix).to(wide_type(layer.dtype));
    if (site.use.is_transposed) matrix = matrix.t();
    matrices[name] = site.column_scales.defined() ? matrix * constants.value_of(site.column_scales) : matrix;
  });
  return matrices;
}

void replace_matrices(Exported& model, const Matrices& matrices, bool dequantize) {
  WeightReplacer(model, matrices, dequantize).run();
}

void merge_adapters(Exported& model, bool dequantize) {
  const Adapters adapters = adapters_of(model);
  std::set<std::string> names;
  for (const auto& [name, adapter] : adapters) names.insert(name);
  remove_adapters(model);
  const BaseLayers layers = find_base_layers_in_any_mode(model);
  Matrices matrices = read_matrices(model, names);
  for (auto& [name, matrix] : matrices) {
    const Adapter& adapter = adapters.at(name);
    const Tensor product =
        mm(adapter.up.flatten(1).to(matrix.dtype()), adapter.down.flatten(1).to(matrix.dtype()));
    const Tensor update = layers.at(name).kind == LayerKind::embedding ? product.t() : product;
    matrix = matrix + update.reshape(matrix.shape()) * adapter.scale();
  }
  replace_matrices(model, matrices, dequantize);
}

}  // namespace taper::lora
