#include "quantization/rewriting.h"

#include <taper/ops.h>

#include "backends/cpu/kernels/kernels.h"
#include "compiler/passes/passes.h"
#include "core/dispatch/bind.h"
#include "graph/aliases.h"
#include "op_args.h"
#include "quantization/constants.h"
#include "quantization/finiteness.h"

namespace taper::detail {
namespace {

// Adds nodes whose results have the fixed and varying sizes of their first argument.
class Emitter {
 public:
  explicit Emitter(Graph& graph) : graph_(graph), old_(std::exchange(graph.nodes, {})) {}

  std::vector<Node>& old_nodes() { return old_; }
  void keep(Node node) { graph_.nodes.push_back(std::move(node)); }

  Tensor add(const Node& beside, const Op& op, std::initializer_list<Argument> arguments) {
    Node node = node_like(beside, op, arguments);
    call_meta(op, examples_of(node.inputs), node.outputs);
    const uint64_t varying = node.result().dim() == 0 ? 0 : node.inputs[0].get<Tensor>().impl_().dynamic_dims;
    Tensor result = graph_.add_tensor(node.result(), varying);
    node.outputs = {result};
    keep(std::move(node));
    return result;
  }

  // A sum is finite only if all its terms are.
  void assert_finite(const Node& beside, const Tensor& x) {
    const Tensor total = add(beside, op_sum::op, {{"", x}, {"dtype", DType::float32}});
    const Tensor is_finite = add(beside, op_isfinite::op, {{"", total}});
    const std::string_view message =
        "the input of a layer holds a NaN or an infinity, which int8-static cannot represent. Give finite "
        "inputs, or quantize with another scheme";
    keep(node_like(beside, op__assert_async_msg::op, {{"", is_finite}, {"", message}}));
  }

 private:
  static Node node_like(const Node& beside, const Op& op, std::initializer_list<Argument> arguments) {
    return {.op = &op,
            .inputs = bind_arguments(op, arguments),
            .module = beside.module,
            .is_exact = beside.is_exact,
            .places = beside.places};
  }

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

  Tensor round(const Node& node, const Product& product, Scheme scheme, bool is_surely_finite) {
    const auto& x = node.inputs[product.input].get<Tensor>();
    if (symbol_of(x) == kNoSymbol) return x;
    Entry& entry = entries_[group_of(symbol_of(x))][symbol_of(x)];
    if (entry.value.defined()) return entry.value;
    if (scheme == Scheme::int8_dynamic)
      return entry.value = emitter_.add(node, op_fake_quantize_rows::op, {{"", x}});
    if (!is_surely_finite) emitter_.assert_finite(node, x);
    const auto [scale, zero] = parameters_for(product.range);
    entry.serves_sums = product.kind == Product::Kind::convolution && zero == 0;
    return entry.value = emitter_.add(node, op_fake_quantize_per_tensor_affine::op,
                                      {{"", x}, {"", scale}, {"", zero}, {"", 0}, {"", 255}});
  }

  // A skip connection that is added to a quantized convolution's result reads the same bytes as the
  // convolutions do, where they spend no bit on a sign. The floats then need never be stored.
  void round_skip_connection(Node& sum) {
    for (const int i : {0, 1}) {
      const Symbol symbol = symbol_of(sum.inputs[i]);
      if (symbol == kNoSymbol || sum.op->parameters[i].written ||
          !convolved_.contains(symbol_of(sum.inputs[1 - i])))
        continue;
      if (const Entry& entry = entries_[group_of(symbol)][symbol]; entry.serves_sums)
        sum.inputs[i] = entry.value;
    }
  }

  void visit(const Node& node, const Product* product) {
    if ((product && product->kind == Product::Kind::convolution) ||
        (is_batch_norm(node) && convolved_.contains(symbol_of(node.inputs[0]))))
      convolved_.insert(symbol_of(node.outputs[0]));
    if (!node.op) entries_.clear();
    if (node.op)
      for_written(node,
                  [&](const Value& v) { for_symbols(v, [&](Symbol s) { entries_.erase(group_of(s)); }); });
  }

 private:
  struct Entry {
    Tensor value;
    bool serves_sums = false;
  };

  Symbol group_of(Symbol symbol) const { return symbol < known_ ? aliases_.group(symbol) : symbol; }

  const Aliases& aliases_;
  int64_t known_;  // The symbols that `aliases_` covers.
  Emitter& emitter_;
  std::map<Symbol, std::map<Symbol, Entry>> entries_;  // By group of aliases.
  std::set<Symbol> convolved_;  // What quantized convolutions give, with or without a batch norm.
};

// Calls `body` with the graph of each mode as model.graph in turn.
void for_each_mode(Exported& model, FunctionRef<void(bool training)> body) {
  body(false);
  if (!model.training) return;
  std::swap(model.graph, model.training->graph);
  body(true);
  std::swap(model.graph, model.training->graph);
}

// Returns its index, among the weights and among the inputs of each graph.
size_t add_buffer(Exported& model, const std::string& name, const Tensor& t) {
  for_each_mode(model, [&](bool) {
    const Tensor value = model.graph.add_tensor(t, 0);
    model.graph.inputs.insert(model.graph.inputs.begin() + std::ssize(model.weights), value);
  });
  model.weights.push_back({name, Weight::Kind::buffer, t});
  return model.weights.size() - 1;
}

void list_operators(Exported& model) {
  for_each_mode(model, [&](bool) {
    for (const Node& node : model.graph.nodes) {
      if (node.op && !node.op->name.starts_with("taper::")) model.operators.emplace(node.op->name);
    }
  });
}

// By index: whether a graph of either mode reads that weight.
std::vector<bool> find_read_weights(Exported& model) {
  std::vector<bool> is_read(model.weights.size());
  for_each_mode(model, [&](bool) {
    std::set<Symbol> read;
    const auto note = [&](Symbol symbol) { read.insert(symbol); };
    for (const Node& node : model.graph.nodes) for_symbols(node.inputs, note);
    for_symbols(model.graph.outputs, note);
    for (size_t i = 0; i < is_read.size(); ++i)
      is_read[i] = is_read[i] || read.contains(symbol_of(model.graph.inputs[i]));
  });
  return is_read;
}

// Weights that were never read stay, such as the counters that training adds to.
void drop_unread_weights(Exported& model, const std::vector<bool>& was_read) {
  const std::vector<bool> is_read = find_read_weights(model);
  std::map<const Storage*, bool> is_needed;  // A tied weight goes with its other names.
  for (size_t i = 0; i < model.weights.size(); ++i) {
    if (is_read[i] || (i < was_read.size() && was_read[i]))
      is_needed[storage_of(model.weights[i].tensor)] |= is_read[i];
  }
  for (auto i = std::ssize(model.weights) - 1; i >= 0; --i) {
    const auto found = is_needed.find(storage_of(model.weights[i].tensor));
    if (found == is_needed.end() || found->second) continue;
    model.weights.erase(model.weights.begin() + i);
    for_each_mode(model, [&](bool) { model.graph.inputs.erase(model.graph.inputs.begin() + i); });
  }
}

// `balances` has the index of each layer's buffer, if it has one.
void round_products(Exported& model, std::span<const Layer> layers,
                    std::span<const std::optional<size_t>> balances, Scheme scheme,
                    std::span<const std::string> excluded) {
  using enum Product::Kind;
  struct Rounding {
    int64_t bits;
    Tensor balance = {}, balanced = {};
  };
  std::vector<Rounding> roundings(layers.size());
  std::map<size_t, std::pair<const Product*, Rounding*>> products;
  for (size_t i = 0; i < layers.size(); ++i) {
    // A table's errors go straight into every later layer, so it and what is tied to it keep 8 bits.
    const bool takes_4_bits =
        scheme == Scheme::int4_weight && std::ranges::all_of(layers[i].products, [](const Product& p) {
          return p.kind == linear && p.matrix.size(p.is_transposed ? 0 : 1) % cpu::kInt4Group == 0;
        });
    roundings[i].bits = takes_4_bits ? 4 : 8;
    if (balances[i]) roundings[i].balance = model.graph.inputs[*balances[i]].get<Tensor>();
    for (const Product& product : layers[i].products) products[product.node] = {&product, &roundings[i]};
  }
  const Aliases aliases(model.graph);
  Finiteness finiteness(model.graph, model.weights.size(), aliases);
  Emitter emitter(model.graph);
  RoundedInputs inputs(aliases, model.graph.symbol_count(), emitter);
  const auto round_weight = [&](const Node& node, const Product& product, Rounding& r) {
    const auto turned = [&](const Tensor& t) {
      return product.is_transposed ? emitter.add(node, op_t::op, {{"", t}}) : t;
    };
    const auto faked = [&](const Tensor& t) {
      return emitter.add(node, op_fake_quantize_weight::op, {{"", t}, {"", r.bits}});
    };
    if (r.balance.defined() && !r.balanced.defined())
      r.balanced =
          faked(emitter.add(node, op_div_Tensor::op, {{"", turned(product.matrix)}, {"", r.balance}}));
    return turned(r.balanced.defined() ? r.balanced : faked(turned(product.matrix)));
  };
  for (size_t i = 0; Node & node : emitter.old_nodes()) {
    const auto found = products.find(i++);
    const bool is_excluded =
        std::ranges::any_of(excluded, [&](const std::string& name) { return is_inside(node.module, name); });
    const auto [product, rounding] =
        found == products.end() || is_excluded ? decltype(products)::mapped_type() : found->second;
    const bool rounds_input = product && (scheme == Scheme::int8_static
                                              ? product->kind != table
                                              : scheme == Scheme::int8_dynamic && product->kind == linear);
    const bool is_surely_finite = rounds_input && finiteness.is_sure(node.inputs[product->input]);
    finiteness.visit(node, rounds_input ? product->input : -1);
    if (product && product->kind != shortcut)
      node.inputs[product->weight] = round_weight(node, *product, *rounding);
    if (product && node.op == &op_bmm::op) node.op = &op_matmul::op;
    if (product && product->kind == linear && rounding->balance.defined())
      node.inputs[product->input] =
          emitter.add(node, op_mul_Tensor::op, {{"", node.inputs[product->input]}, {"", rounding->balance}});
    if (rounds_input) node.inputs[product->input] = inputs.round(node, *product, scheme, is_surely_finite);
    if (is_sum(node) && !is_excluded) inputs.round_skip_connection(node);
    inputs.visit(node, product);
    if (product && product->kind == table && rounding->balance.defined()) {
      const Tensor rows = model.graph.add_tensor(node.result(), node.result().impl_().dynamic_dims);
      Node lookup = node;
      lookup.outputs = {rows};
      emitter.keep(std::move(lookup));
      node.op = &op_mul_Tensor::op;
      node.inputs = {rows, rounding->balance};
    }
    emitter.keep(std::move(node));
  }
}

// Turns each fake-quantized weight into a dequantization of integers and scales, which both modes share.
class WeightQuantizer {
 public:
  explicit WeightQuantizer(Exported& model) : model_(model) {}

  void rewrite_graph() {
    const Exported before = model_;
    const Constants constants(before);
    for (size_t i = 0; i < before.graph.nodes.size(); ++i) {
      const Node& old = before.graph.nodes[i];
      const Tensor weight =
          old.op == &op_fake_quantize_weight::op ? constants.value_of(old.inputs[0].get<Tensor>()) : Tensor();
      if (!weight.defined()) continue;
      const auto bits = old.input("bits").as<int64_t>();
      const size_t index = find_or_add(weight, *constants.source_of(old.inputs[0].get<Tensor>()), bits);
      const Value values = model_.graph.inputs[index];
      const Value scales = model_.graph.inputs[index + 1];
      Node& node = model_.graph.nodes[i];
      node.op = bits == 4 ? &op_dequantize_int4::op : &op_dequantize_per_channel::op;
      node.inputs = bits == 4 ? Values{values, scales, weight.dtype()}
                              : Values{values, scales, Value(), 0, -127, 127, DType::int8, weight.dtype()};
    }
    remove_dead_code(model_.graph);
  }

 private:
  // The index of the integers, which the scales follow.
  size_t find_or_add(const Tensor& weight, const Weight& source, int64_t bits) {
    // A weight that was computed may lie where an earlier one did, so those are known by their values.
    const bool is_stored = storage_of(weight) == storage_of(source.tensor);
    std::vector<size_t>& known = done_[format("{} {}", is_stored ? view_key(weight) : source.name, bits)];
    if (is_stored && !known.empty()) return known[0];
    const auto [values, scales] = quantize_weight(weight, bits);
    check(all(isfinite(scales)).item<bool>(), "weight '{}' is not finite", source.name);
    for (const size_t index : known) {
      if (equal(model_.weights[index].tensor, values) && equal(model_.weights[index + 1].tensor, scales))
        return index;
    }
    known.push_back(add_buffer(model_, source.name, values));
    add_buffer(model_, source.name + "_scale", scales);
    return known.back();
  }

  Exported& model_;
  std::map<std::string, std::vector<size_t>> done_;
};

}  // namespace

Exported with_fake_quantization(Exported model, std::span<const Layer> layers, Scheme scheme,
                                std::span<const std::string> excluded) {
  const std::optional<std::vector<Layer>> in_training =
      model.training ? same_layers_in_training(model, layers) : std::nullopt;
  if (model.training && !in_training) {
    model.training.reset();
    model.training_refusal =
        "the model uses a quantized weight in another way in training mode. Exclude that layer";
  }
  std::vector<std::optional<size_t>> balances;
  for (const Layer& layer : layers) {
    const Tensor& balance = layer.products[0].balance;
    balances.push_back(balance.defined()
                           ? std::optional(add_buffer(model, layer.paths[1] + "_balance", balance))
                           : std::nullopt);
  }
  for_each_mode(model, [&](bool training) {
    round_products(model, training ? std::span<const Layer>(*in_training) : layers, balances, scheme,
                   excluded);
  });
  model.archive = {};
  model.deflated_archive_size = 0;
  model.payloads.clear();
  list_operators(model);
  return model;
}

Exported with_quantized_weights(Exported model) {
  const std::vector<bool> was_read = find_read_weights(model);
  WeightQuantizer quantizer(model);
  for_each_mode(model, [&](bool) { quantizer.rewrite_graph(); });
  check(model.weights.size() > was_read.size(),
        "the program has no fake-quantized weight. Call prepare_qat() first");
  drop_unread_weights(model, was_read);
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
