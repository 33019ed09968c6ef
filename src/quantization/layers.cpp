#include "quantization/layers.h"

#include <taper/ops.h>

#include "compiler/passes.h"
#include "core/bind.h"
#include "cpu/kernels.h"
#include "graph/aliases.h"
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

bool is_sum(const Node& node) { return node.op == &op_add_Tensor::op || node.op == &form_add__Tensor; }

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
    if (node.op && node.op->find("running_mean") >= 0 && is_fresh(0))
      makers[symbol_of(node.outputs[0])] = makers[symbol_of(node.inputs[0])];
    if (is_sum(node) && is_fresh(0) && is_fresh(1))
      makers[symbol_of(node.inputs[1])]->products.push_back({i, Product::Kind::shortcut, 1, -1, {}, false});
  }
}

// Adds nodes whose results have the fixed and varying sizes of their first argument.
class Emitter {
 public:
  explicit Emitter(Graph& graph) : graph_(graph), old_(std::exchange(graph.nodes, {})) {}

  std::vector<Node>& old_nodes() { return old_; }
  void keep(Node node) { graph_.nodes.push_back(std::move(node)); }

  Tensor add(const Node& beside, const Op& op, std::initializer_list<Argument> arguments) {
    Node node{.op = &op,
              .inputs = bind_arguments(op, arguments),
              .module = beside.module,
              .is_exact = beside.is_exact};
    call_meta(op, examples_of(node.inputs), node.outputs);
    Tensor result = graph_.add_tensor(node.result(), node.inputs[0].get<Tensor>().impl_().dynamic_dims);
    node.outputs = {result};
    keep(std::move(node));
    return result;
  }

 private:
  Graph& graph_;
  std::vector<Node> old_;
};

// The scale and the zero point that take a range, with 0 in it, to unsigned bytes.
std::pair<double, int64_t> parameters_for(std::pair<float, float> range) {
  const double low = std::min(range.first, 0.0F);
  const double scale =
      std::max<double>((std::max(range.second, 0.0F) - low) / 255, std::numeric_limits<float>::min());
  return {scale, std::lround(-low / scale)};
}

// The inputs that have been rounded, until they are written.
class RoundedInputs {
 public:
  RoundedInputs(const Aliases& aliases, int64_t known, Emitter& emitter)
      : aliases_(aliases), known_(known), emitter_(emitter) {}

  Tensor round(const Node& node, const Product& product, Scheme scheme) {
    const auto& x = node.inputs[product.input].get<Tensor>();
    if (symbol_of(x) == kNoSymbol) return x;
    Entry& entry = entries_[aliases_.group(symbol_of(x))][symbol_of(x)];
    if (entry.value.defined()) return entry.value;
    if (scheme == Scheme::int8_dynamic)
      return entry.value = emitter_.add(node, op_fake_quantize_rows::op, {{"", x}});
    const auto [scale, zero] = parameters_for(product.range);
    entry.serves_sums = product.kind == Product::Kind::convolution && zero == 0;
    return entry.value = emitter_.add(node, op_fake_quantize_per_tensor_affine::op,
                                      {{"", x}, {"", scale}, {"", zero}, {"", 0}, {"", 255}});
  }

  // The skip connection around a convolution reads the same bytes, where they spend no bit on a sign. The
  // floats then need never be stored.
  void visit(Node& node) {
    for (int i = 0; is_sum(node) && i < 2; ++i) {
      const Symbol symbol = symbol_of(node.inputs[i]);
      if (symbol == kNoSymbol || symbol >= known_ || node.op->parameters[i].written) continue;
      if (const Entry& entry = entries_[aliases_.group(symbol)][symbol]; entry.serves_sums)
        node.inputs[i] = entry.value;
    }
    if (!node.op) entries_.clear();
    if (node.op)
      for_written(node, [&](const Value& v) {
        for_symbols(v, [&](Symbol s) { entries_.erase(s < known_ ? aliases_.group(s) : kNoSymbol); });
      });
  }

 private:
  struct Entry {
    Tensor value;
    bool serves_sums = false;
  };

  const Aliases& aliases_;
  int64_t known_;  // The symbols that `aliases_` covers.
  Emitter& emitter_;
  std::map<Symbol, std::map<Symbol, Entry>> entries_;  // By group of aliases.
};

void list_operators(Exported& model) {
  for (const Node& node : model.graph.nodes) {
    if (node.op && !node.op->name.starts_with("taper::")) model.operators.emplace(node.op->name);
  }
}

// Weights that were never read stay, such as the counters that training adds to.
void drop_unread_weights(Exported& model, const std::set<Symbol>& read_before) {
  std::set<Symbol> read;
  const auto note = [&](Symbol symbol) { read.insert(symbol); };
  for (const Node& node : model.graph.nodes) for_symbols(node.inputs, note);
  for_symbols(model.graph.outputs, note);
  std::map<const Storage*, bool> is_needed;  // A tied weight goes with its other names.
  for (size_t i = 0; i < model.weights.size(); ++i) {
    const Symbol symbol = symbol_of(model.graph.inputs[i]);
    if (read.contains(symbol) || read_before.contains(symbol))
      is_needed[storage_of(model.weights[i].tensor)] |= read.contains(symbol);
  }
  for (auto i = std::ssize(model.weights) - 1; i >= 0; --i) {
    const auto found = is_needed.find(storage_of(model.weights[i].tensor));
    if (found == is_needed.end() || found->second) continue;
    model.weights.erase(model.weights.begin() + i);
    model.graph.inputs.erase(model.graph.inputs.begin() + i);
  }
}

}  // namespace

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
  add_shortcuts(model.graph, layers);
  return layers;
}

Exported with_fake_quantization(Exported model, std::span<const Layer> layers, Scheme scheme) {
  using enum Product::Kind;
  std::map<size_t, std::pair<const Product*, int64_t>> products;
  for (const Layer& layer : layers) {
    // A table's errors go straight into every later layer, so it and what is tied to it keep 8 bits.
    const bool takes_4_bits =
        scheme == Scheme::int4_weight && std::ranges::all_of(layer.products, [](const Product& p) {
          return p.kind == linear && p.matrix.size(p.is_transposed ? 0 : 1) % cpu::kInt4Group == 0;
        });
    for (const Product& product : layer.products) products[product.node] = {&product, takes_4_bits ? 4 : 8};
  }
  const Aliases aliases(model.graph);
  Emitter emitter(model.graph);
  RoundedInputs inputs(aliases, model.graph.symbol_count(), emitter);
  for (size_t i = 0; Node & node : emitter.old_nodes()) {
    if (const auto found = products.find(i++); found != products.end()) {
      const auto& [product, bits] = found->second;
      const auto turned = [&, is_transposed = product->is_transposed](const Tensor& t) {
        return is_transposed ? emitter.add(node, op_t::op, {{"", t}}) : t;
      };
      if (product->kind != shortcut)
        node.inputs[product->weight] = turned(
            emitter.add(node, op_fake_quantize_weight::op, {{"", turned(product->matrix)}, {"", bits}}));
      if (node.op == &op_bmm::op) node.op = &op_matmul::op;
      if (scheme == Scheme::int8_static ? product->kind != table
                                        : scheme == Scheme::int8_dynamic && product->kind == linear)
        node.inputs[product->input] = inputs.round(node, *product, scheme);
    }
    inputs.visit(node);
    emitter.keep(std::move(node));
  }
  model.archive = {}, model.deflated_archive_size = 0;
  model.payloads.clear();
  list_operators(model);
  return model;
}

Exported with_quantized_weights(Exported model) {
  const Exported before = model;
  const Constants constants(before);
  std::set<Symbol> read;
  for (const Node& node : model.graph.nodes)
    for_symbols(node.inputs, [&](Symbol symbol) { read.insert(symbol); });
  struct Quantized {
    Tensor values, scales;
  };
  std::map<std::string, Quantized> done;
  const size_t first_new = model.weights.size();
  const auto add_weight = [&](const std::string& name, const Tensor& t) {
    Tensor value = model.graph.add_tensor(t, 0);
    model.graph.inputs.insert(model.graph.inputs.begin() + std::ssize(model.weights), value);
    model.weights.push_back({name, Weight::Kind::buffer, t});
    return value;
  };
  for (Node& node : model.graph.nodes) {
    const Tensor weight =
        node.op == &op_fake_quantize_weight::op ? constants.value_of(node.inputs[0].get<Tensor>()) : Tensor();
    if (!weight.defined()) continue;
    const Weight& source = *constants.source_of(node.inputs[0].get<Tensor>());
    const std::string& name = source.name;
    const auto bits = node.input("bits").as<int64_t>();
    Quantized& q = done[format("{} {}", view_key(weight), bits)];
    // A weight that was computed may lie where an earlier one did.
    if (!q.values.defined() || storage_of(weight) != storage_of(source.tensor)) {
      const auto [values, scales] = quantize_weight(weight, bits);
      check(all(isfinite(scales)).item<bool>(), "weight '{}' is not finite", name);
      q = {add_weight(name, values), add_weight(name + "_scale", scales)};
    }
    node.op = bits == 4 ? &op_dequantize_int4::op : &op_dequantize_per_channel::op;
    node.inputs = bits == 4 ? Values{q.values, q.scales, weight.dtype()}
                            : Values{q.values, q.scales, Value(), 0, -127, 127, DType::int8, weight.dtype()};
  }
  check(model.weights.size() > first_new,
        "the program has no fake-quantized weight. Call prepare_qat() first");
  remove_dead_code(model.graph);
  drop_unread_weights(model, read);
  std::set<std::string> names;
  for (Weight& weight : model.weights) {
    const std::string plain = weight.name;
    for (int count = 1; !names.insert(weight.name).second; ++count)
      weight.name = format("{}_{}", plain, count);
  }
  list_operators(model);
  return model;
}

}  // namespace taper::detail
