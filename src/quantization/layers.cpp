#include "quantization/layers.h"

#include <taper/ops.h>

#include "op_args.h"
#include "quantization/constants.h"

namespace taper::detail {
namespace {

std::optional<Product> as_product(const Node& node, size_t index) {
  if (!node.op || node.autocast || node.outputs.size() != 1 || !node.outputs[0].is<Tensor>())
    return std::nullopt;
  using enum Product::Kind;
  const auto product = [&](Product::Kind kind, int input, int weight, bool is_transposed) {
    return Product{index, kind, input, weight, node.inputs[weight].get<Tensor>(), is_transposed};
  };
  const Op* op = node.op;
  if (op == &op_linear::op) return product(linear, 0, 1, false);
  if (op == &op_addmm::op) return product(linear, 1, 2, true);
  if (op == &op_mm::op || op == &op_matmul::op || op == &op_bmm::op) return product(linear, 0, 1, true);
  if (op == &op_embedding::op) return product(table, 1, 0, false);
  const bool convolves = op->name.find("conv") != std::string_view::npos && op->find("input") == 0 &&
                         op->find("weight") == 1 && op->find("dilation") >= 0;
  const bool is_plain = op->find("output_padding") < 0 ||
                        (op->find("transposed") >= 0 && is_constant(node.input("transposed")) &&
                         !node.input("transposed").as<bool>());
  return convolves && is_plain ? std::optional(product(convolution, 0, 1, false)) : std::nullopt;
}

// PyTorch decomposes a linear layer on a strided input into a batched product with the weight repeated.
Tensor repeated_matrix(const Constants& constants, Tensor t) {
  const Shape matrix = t.shape().slice(std::max<int64_t>(t.dim() - 2, 0), t.dim());
  while (t.dim() > 2 && t.shape().slice(t.dim() - 2, t.dim()) == matrix) {
    const Node* node = constants.producer(t);
    if (!node || (node->op != &op_view::op && node->op != &op_expand::op)) break;
    t = node->inputs[0].get<Tensor>();
  }
  return t.shape() == matrix ? t : Tensor();
}

bool can_quantize(const Product& product, const Node& node, const Tensor& weight) {
  if (!weight.defined() || weight.numel() == 0 ||
      !(is_half(weight.dtype()) || weight.dtype() == DType::float32))
    return false;
  if (product.kind != Product::Kind::convolution
          ? weight.dim() != 2
          : weight.dim() < 3 || !is_constant(node.input("groups")) ||
                (weight.size(1) == 1 && node.input("groups").as<int64_t>() > 1))
    return false;
  return isfinite(amax(weight) - amin(weight)).item<bool>();
}

// A table has a scale for each row, so its columns should be of one size. GPT-2's has small ones where its
// activations are huge, and without this its perplexity rises by 5%.
void balance_table(const Constants& constants, Layer& layer) {
  const auto rows_of = [&](const Product& p) {
    return p.is_transposed ? constants.value_of(p.matrix).t() : constants.value_of(p.matrix);
  };
  if (std::ranges::count(layer.products, Product::Kind::table, &Product::kind) == 0) return;
  const Tensor table = rows_of(layer.products[0]);
  const auto is_alike = [&](const Product& p) {
    return p.kind != Product::Kind::convolution && view_key(rows_of(p)) == view_key(table);
  };
  if (!std::ranges::all_of(layer.products, is_alike)) return;
  const Tensor sizes = maximum(amax(table, {0}), -amin(table, {0})).to(DType::float32);
  const Tensor balance = clamp_min(nan_to_num(sizes / amax(sizes), 1), 1.0 / 256).to(table.dtype());
  for (Product& product : layer.products) product.balance = balance;
}

// A convolution on a skip connection would store floats only for the sum to read them. It can store bytes.
void add_shortcuts(const Graph& graph, std::vector<Layer>& layers) {
  std::map<Symbol, Layer*> makers;  // Of what a convolution gives, with or without a batch norm.
  for (Layer& layer : layers) {
    for (const Product& product : layer.products) {
      if (product.kind == Product::Kind::convolution)
        makers[symbol_of(graph.nodes[product.node].result())] = &layer;
    }
  }
  std::vector<int64_t> readers(graph.symbol_count());
  for (const Node& node : graph.nodes) for_symbols(node.inputs, [&](Symbol symbol) { ++readers[symbol]; });
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    const auto is_fresh = [&](int input) {
      return makers.contains(symbol_of(node.inputs[input])) && readers[symbol_of(node.inputs[input])] == 1;
    };
    if (is_batch_norm(node) && is_fresh(0))
      makers[symbol_of(node.outputs[0])] = makers[symbol_of(node.inputs[0])];
    if (is_sum(node) && is_fresh(0) && is_fresh(1))
      makers[symbol_of(node.inputs[1])]->products.push_back({i, Product::Kind::shortcut, 1, -1, {}, false});
  }
}

}  // namespace

bool is_sum(const Node& node) { return node.op == &op_add_Tensor::op || node.op == &form_add__Tensor; }

bool is_batch_norm(const Node& node) { return node.op && node.op->find("running_mean") >= 0; }

bool Layer::is_inside(const std::string& module) const {
  return std::ranges::any_of(paths, [&](const std::string& path) { return detail::is_inside(path, module); });
}

std::vector<Layer> find_layers(const Exported& model) {
  const Constants constants(model);
  std::vector<Layer> layers;
  std::map<const Storage*, size_t> places;
  for (size_t i = 0; i < model.graph.nodes.size(); ++i) {
    const Node& node = model.graph.nodes[i];
    std::optional<Product> product = as_product(node, i);
    if (product && node.op == &op_bmm::op) product->matrix = repeated_matrix(constants, product->matrix);
    const Weight* source =
        product && product->matrix.defined() ? constants.source_of(product->matrix) : nullptr;
    const Node* maker = source ? constants.producer(product->matrix) : nullptr;
    if (!source || !is_floating_point(source->tensor.dtype()) ||
        (maker && maker->op == &op_fake_quantize_weight::op) ||
        !can_quantize(*product, node, constants.value_of(product->matrix)))
      continue;
    const auto [place, is_new] = places.try_emplace(storage_of(source->tensor), layers.size());
    Layer& layer = is_new ? layers.emplace_back() : layers[place->second];
    if (is_new || layer.products.back().kind == Product::Kind::table)
      layer.name = node.module.empty() ? source->name : node.module;
    layer.paths.insert(layer.paths.end(), {node.module, source->name});
    layer.products.push_back(*product);
  }
  for (Layer& layer : layers) balance_table(constants, layer);
  add_shortcuts(model.graph, layers);
  return layers;
}

std::optional<std::vector<Layer>> same_layers_in_training(const Exported& model,
                                                          std::span<const Layer> layers) {
  Exported training = model;
  training.graph = model.training->graph;
  const std::vector<Layer> candidates = find_layers(training);
  const auto is_shortcut = [](const Product& p) { return p.kind == Product::Kind::shortcut; };
  std::vector<Layer> found;
  for (const Layer& layer : layers) {
    const auto same = std::ranges::find(candidates, layer.paths, &Layer::paths);
    if (same == candidates.end()) return std::nullopt;
    // Shortcuts come last. Stochastic depth, for one, takes them away.
    std::vector<Product>& products = found.emplace_back(*same).products;
    if (products.size() != layer.products.size()) std::erase_if(products, is_shortcut);
    for (size_t i = 0; i < products.size(); ++i) {
      if (products[i].kind != layer.products[i].kind) return std::nullopt;
      products[i].range = layer.products[i].range;
    }
  }
  return found;
}

}  // namespace taper::detail
