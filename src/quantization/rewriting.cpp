#include "quantization/rewriting.h"

#include <taper/ops.h>

#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "compiler/passes/passes.h"
#include "graph/aliases.h"
#include "graph/node_builder.h"
#include "graph/pass.h"
#include "quantization/constants.h"
#include "quantization/finiteness.h"
#include "runtime/editing.h"
#include "runtime/weight_editing.h"

namespace taper::detail {
namespace {

// Returns the quantization that maps a range, widened to include 0, to all 256 unsigned bytes.
QuantParams params_for_range(ValueRange range) {
  const double low = std::min(range.low, 0.0F);
  const double high = std::max(range.high, 0.0F);
  const double scale = std::max<double>((high - low) / 255, std::numeric_limits<float>::min());
  return {.scale = scale, .zero_point = static_cast<uint8_t>(std::lround(-low / scale))};
}

// Inserts the fake quantizers into one graph.
class FakeQuantizer {
 public:
  // `column_scale_inputs` has, for each layer with column scales, the index of the graph's input that holds
  // them.
  FakeQuantizer(Exported& model, std::span<const Layer> layers,
                std::span<const std::optional<size_t>> column_scale_inputs, Scheme scheme)
      : graph_(model.graph),
        scheme_(scheme),
        old_symbol_count_(graph_.symbol_count()),
        aliases_(graph_),
        finiteness_(graph_, model.weights.size(), aliases_),
        layers_(layers.size()) {
    for (size_t i = 0; i < layers.size(); ++i) {
      layers_[i].bits = weight_bits(layers[i], scheme);
      if (const std::optional<size_t> input = column_scale_inputs[i])
        layers_[i].column_scales = graph_.inputs[*input].get<Tensor>();
      for (const WeightUse& use : layers[i].uses) uses_[use.node] = {&use, &layers_[i]};
    }
  }

  void run(std::span<const std::string> excluded) {
    std::vector<Node> old_nodes = std::exchange(graph_.nodes, {});
    for (size_t i = 0; i < old_nodes.size(); ++i) {
      Node& node = old_nodes[i];
      const bool is_excluded = std::ranges::any_of(
          excluded, [&](const std::string& name) { return is_inside(node.module, name); });
      const auto found = is_excluded ? uses_.end() : uses_.find(i);
      const auto [use, layer] = found == uses_.end() ? LayerUse{} : found->second;
      if (use)
        quantize_arguments(node, *use, *layer);
      else
        finiteness_.visit(node, nullptr);
      if (!is_excluded && is_tensor_sum(node)) reuse_quantized_operands(node);
      note_effects(node, use);
      if (use && use->kind == WeightUse::Kind::embedding && layer->column_scales.defined())
        scale_result(node, layer->column_scales);
      graph_.nodes.push_back(std::move(node));
    }
  }

 private:
  struct LayerState {
    int64_t bits = 8;
    Tensor column_scales;     // The graph's value, if the layer has any.
    Tensor equalized_weight;  // The fake quantization of the weight over those, which all uses share.
  };
  struct LayerUse {
    const WeightUse* use = nullptr;
    LayerState* layer = nullptr;
  };
  // The fake quantization of an activation.
  struct QuantizedInput {
    Tensor value;
    bool may_feed_sums = false;
  };

  bool quantizes_input(const WeightUse& use) const {
    if (scheme_ == Scheme::int8_static) return use.kind != WeightUse::Kind::embedding;
    return is_dynamic() && use.kind == WeightUse::Kind::linear;
  }
  bool is_dynamic() const { return scheme_ == Scheme::int8_dynamic || scheme_ == Scheme::int4_dynamic; }
  // Whether each group of the input gets a scale, and not each row.
  bool quantizes_groups(const WeightUse& use) const {
    return use.has_whole_groups() && (scheme_ == Scheme::int4_dynamic || (is_dynamic() && use.has_outliers));
  }

  // Adds a node that works for `user`, and so has its module, source info and precision.
  Node& add_node(const Node& user, Node node) {
    node.module = user.module;
    node.call = user.call;
    node.is_exact = user.is_exact;
    node.sources = user.sources;
    return graph_.nodes.emplace_back(std::move(node));
  }

  // Adds such a node, and returns its result. That must be a scalar, or vary in the sizes in which `self`
  // does.
  template <class Call>
  Tensor add_call(const Node& user, const Call& arguments) {
    Node& node = add_node(user, make_node(arguments));
    call_meta(*node.op, examples_of(node.inputs), node.outputs);
    const uint64_t dynamic_dims = node.result().dim() == 0 ? 0 : self_tensor(node).impl_().dynamic_dims;
    Tensor result = graph_.add_tensor(node.result(), dynamic_dims);
    node.outputs = {result};
    return result;
  }

  // A sum is finite only if all its terms are.
  void assert_finite(const Node& user, const Tensor& x) {
    const Tensor total = add_call(user, nodes::sum{.self = x, .dtype = DType::float32});
    const Tensor is_finite = add_call(user, nodes::isfinite{.self = total});
    const std::string message =
        "the input of a layer holds a NaN or an infinity, which int8-static cannot represent. Give finite "
        "inputs, or quantize with another scheme";
    add_node(user, make_node(nodes::_assert_async_msg{.self = is_finite, .assert_msg = message}));
  }

  void quantize_arguments(Node& node, const WeightUse& use, LayerState& layer) {
    const bool has_quantized_input = quantizes_input(use);
    const bool needs_assertion = has_quantized_input && !finiteness_.is_surely_finite(node.input(use.input));
    finiteness_.visit(node, has_quantized_input ? &node.input(use.input) : nullptr);

    if (use.kind != WeightUse::Kind::skip_connection)
      node.input(use.weight) = quantize_weight_of(node, use, layer);
    // The new weight is one matrix, and no longer a batch of copies.
    if (const auto bmm = match<nodes::bmm>(node))
      set_call(node, nodes::matmul{.self = bmm->self, .other = bmm->mat2});

    Tensor input = node.input(use.input).get<Tensor>();
    // The optimizer merges the equal nodes of layers that share their input and their column scales.
    if (quantizes_groups(use)) {
      input = add_call(node, nodes::fake_quantize_groups{.self = input, .factors = layer.column_scales});
    } else {
      if (use.kind == WeightUse::Kind::linear && layer.column_scales.defined())
        input = add_call(node, nodes::mul_Tensor{.self = input, .other = layer.column_scales});
      if (has_quantized_input) input = quantize_input(node, use, input, needs_assertion);
    }
    node.input(use.input) = input;
  }

  Tensor quantize_weight_of(const Node& node, const WeightUse& use, LayerState& layer) {
    // The quantizer takes a row for each output, so a transposed weight is turned around and back.
    const auto transpose_if_needed = [&](const Tensor& t) {
      return use.is_transposed ? add_call(node, nodes::t{.self = t}) : t;
    };
    const auto fake_quantize = [&](const Tensor& t) {
      const bool uneven = layer.bits == 4 && scheme_ == Scheme::int4_dynamic;
      return add_call(node, nodes::fake_quantize_weight{.self = t, .bits = layer.bits, .uneven = uneven});
    };
    if (!layer.column_scales.defined())
      return transpose_if_needed(fake_quantize(transpose_if_needed(use.matrix)));
    if (!layer.equalized_weight.defined()) {
      const Tensor rows = transpose_if_needed(use.matrix);
      layer.equalized_weight =
          fake_quantize(add_call(node, nodes::div_Tensor{.self = rows, .other = layer.column_scales}));
    }
    return transpose_if_needed(layer.equalized_weight);
  }

  // Layers that read the same activation share its quantization.
  Tensor quantize_input(const Node& node, const WeightUse& use, const Tensor& x, bool needs_assertion) {
    if (is_constant(x)) return x;
    QuantizedInput& quantized = quantized_input(symbol_of(x));
    if (quantized.value.defined()) return quantized.value;
    if (is_dynamic()) {
      quantized.value = add_call(node, nodes::fake_quantize_rows{.self = x});
      return quantized.value;
    }
    if (needs_assertion) assert_finite(node, x);
    const QuantParams params = params_for_range(use.input_range);
    quantized.value = add_call(node, nodes::fake_quantize_per_tensor_affine{.self = x,
                                                                            .scale = params.scale,
                                                                            .zero_point = params.zero_point,
                                                                            .quant_min = params.quant_min,
                                                                            .quant_max = params.quant_max});
    // With a zero point of 0 the bytes spend no bit on a sign, and are precise enough for a skip connection.
    quantized.may_feed_sums = use.kind == WeightUse::Kind::convolution && params.zero_point == 0;
    return quantized.value;
  }

  // A skip connection that is added to a quantized convolution's result reads the same bytes as the
  // convolutions do. Its floats then need never be stored.
  void reuse_quantized_operands(Node& sum) {
    const auto reuse = [&](Value& operand, const Value& other) {
      if (symbol_of(operand) == kNoSymbol || !convolution_results_.contains(symbol_of(other))) return;
      const QuantizedInput& quantized = quantized_input(symbol_of(operand));
      if (quantized.may_feed_sums) operand = quantized.value;
    };
    if (!writes(sum)) reuse(sum.input("self"), sum.input("other"));
    reuse(sum.input("other"), sum.input("self"));
  }

  // Notes the results of convolutions, and forgets the quantization of whatever the node may write.
  void note_effects(const Node& node, const WeightUse* use) {
    const bool is_convolution = use && use->kind == WeightUse::Kind::convolution;
    if (is_convolution || (is_batch_norm(node) && convolution_results_.contains(symbol_of(self_of(node)))))
      convolution_results_.insert(symbol_of(node.outputs[0]));
    if (!node.op) {
      quantized_inputs_.clear();
      return;
    }
    for_written(node, [&](const Value& target) {
      for_symbols(target, [&](Symbol symbol) { quantized_inputs_.erase(group_of(symbol)); });
    });
  }

  // Adds a copy of the node, and turns the node itself into that copy's result times `scales`.
  void scale_result(Node& node, const Tensor& scales) {
    const Tensor unscaled = graph_.add_tensor(node.result(), node.result().impl_().dynamic_dims);
    graph_.nodes.push_back(node);
    graph_.nodes.back().outputs = {unscaled};
    set_call(node, nodes::mul_Tensor{.self = unscaled, .other = scales});
  }

  Symbol group_of(Symbol symbol) const {
    return symbol < old_symbol_count_ ? aliases_.group(symbol) : symbol;
  }
  QuantizedInput& quantized_input(Symbol symbol) { return quantized_inputs_[group_of(symbol)][symbol]; }

  Graph& graph_;
  Scheme scheme_;
  int64_t old_symbol_count_;  // `aliases_` covers only these.
  Aliases aliases_;
  Finiteness finiteness_;
  std::vector<LayerState> layers_;
  std::map<size_t, LayerUse> uses_;  // By the index of the node.
  // By the group of aliases, so that a write can forget them all, and then by symbol.
  std::map<Symbol, std::map<Symbol, QuantizedInput>> quantized_inputs_;
  std::set<Symbol> convolution_results_;  // Of quantized convolutions, before or after a batch norm.
};

// Returns the buffer's index among the weights.
size_t add_buffer(Exported& model, const std::string& name, const Tensor& t) {
  return add_weight(model, {name, Weight::Kind::buffer, t});
}

// A weight that is quantized in two ways, such as whole and transposed, gives two buffers of one name.
void make_weight_names_unique(Exported& model) {
  std::set<std::string> names;
  for (Weight& weight : model.weights) {
    const std::string original = weight.name;
    for (int count = 1; names.contains(weight.name); ++count) weight.name = format("{}_{}", original, count);
    names.insert(weight.name);
  }
}

// Turns each fake-quantized weight into a dequantization of integers and scales, which both modes share.
class WeightQuantizer {
 public:
  WeightQuantizer(Exported& model, std::span<const Layer> layers) : model_(model) {
    for (const Layer& layer : layers) {
      if (layer.integers.values.defined()) chosen_[layer.storage] = layer.integers;
    }
  }

  void rewrite_graph() {
    // Adding buffers moves the model's weights, so the constants are those of a copy.
    const Exported before = model_;
    const ConstantValues constants(before);
    for (size_t i = 0; i < before.graph.nodes.size(); ++i) {
      const auto fake = match<nodes::fake_quantize_weight>(before.graph.nodes[i]);
      const Tensor weight = fake ? constants.value_of(fake->self) : Tensor();
      if (!fake || !weight.defined()) continue;
      const int64_t bits = fake->bits.value();
      const size_t index = find_or_add(weight, *constants.source_of(fake->self), bits, fake->uneven.value());
      const auto& values = model_.graph.inputs[index].get<Tensor>();
      const auto& scales = model_.graph.inputs[index + 1].get<Tensor>();
      set_dequantization(model_.graph.nodes[i], {values, scales}, weight.dtype(), fake->uneven.value());
    }
    remove_dead_code(model_.graph);
  }

 private:
  // Returns the index of the buffer that holds the weight's integers. Its scales are the next buffer.
  size_t find_or_add(const Tensor& weight, const Weight& source, int64_t bits, bool uneven) {
    // A stored weight is known by its address. A computed one may reuse the address of an earlier one, so it
    // is known by its values.
    const bool is_stored = storage_of(weight) == storage_of(source.tensor);
    std::vector<size_t>& candidates =
        added_[format("{} {}", is_stored ? view_key(weight) : source.name, bits)];
    if (is_stored && !candidates.empty()) return candidates[0];
    const auto chosen = chosen_.find(storage_of(source.tensor));
    const auto [values, scales] = chosen == chosen_.end()
                                      ? quantize_weight(weight, bits, uneven)
                                      : std::array{chosen->second.values, chosen->second.scales};
    check(all(isfinite(scales)).item<bool>(), "weight '{}' is not finite", source.name);
    for (const size_t index : candidates) {
      if (equal(model_.weights[index].tensor, values) && equal(model_.weights[index + 1].tensor, scales))
        return index;
    }
    candidates.push_back(add_buffer(model_, source.name, values));
    add_buffer(model_, source.name + kScaleSuffix, scales);
    return candidates.back();
  }

  Exported& model_;
  std::map<const Storage*, IntegerWeight> chosen_;
  std::map<std::string, std::vector<size_t>> added_;
};

}  // namespace

void set_dequantization(Node& node, const IntegerWeight& weight, DType dtype, bool uneven) {
  if (weight.values.dtype() == DType::uint8) {
    set_call(node, nodes::dequantize_int4{
                     .self = weight.values, .scales = weight.scales, .dtype = dtype, .uneven = uneven});
    return;
  }
  set_call(node, nodes::dequantize_per_channel{.input = weight.values,
                                               .scales = weight.scales,
                                               .zero_points = {},
                                               .axis = 0,
                                               .quant_min = -127,
                                               .quant_max = 127,
                                               .dtype = DType::int8,
                                               .out_dtype = dtype});
}

Exported with_fake_quantization(Exported model, std::span<const Layer> layers, Scheme scheme,
                                std::span<const std::string> excluded) {
  const std::optional<std::vector<Layer>> in_training =
      model.training ? same_layers_in_training(model, layers) : std::nullopt;
  if (model.training && !in_training) {
    model.training.reset();
    model.training_refusal =
        "the model uses a quantized weight in another way in training mode. Exclude that layer";
  }
  std::vector<std::optional<size_t>> column_scale_inputs(layers.size());
  std::map<const Storage*, size_t> added_scales;  // Layers that read one value may share theirs.
  for (size_t i = 0; i < layers.size(); ++i) {
    const Tensor& scales = layers[i].uses[0].column_scales;
    const std::string& weight_name = layers[i].paths[1];
    if (!scales.defined()) continue;
    const auto [entry, is_new] = added_scales.try_emplace(storage_of(scales));
    if (is_new) entry->second = add_buffer(model, weight_name + kBalanceSuffix, scales);
    column_scale_inputs[i] = entry->second;
  }
  for_each_mode(model, [&](bool training) {
    const std::span<const Layer> mode_layers = training ? std::span<const Layer>(*in_training) : layers;
    run_pass(model.graph, "insert_fake_quantization",
             [&](Graph&) { FakeQuantizer(model, mode_layers, column_scale_inputs, scheme).run(excluded); });
  });
  // The archive that the model came from no longer describes it.
  model.archive = {};
  model.deflated_archive_size = 0;
  model.payloads.clear();
  list_operators(model);
  return model;
}

Exported with_quantized_weights(Exported model, std::span<const Layer> layers) {
  const std::vector<bool> was_read = find_read_weights(model);
  WeightQuantizer quantizer(model, layers);
  for_each_mode(model, [&](bool) {
    run_pass(model.graph, "quantize_weights", [&](Graph&) { quantizer.rewrite_graph(); });
  });
  check(model.weights.size() > was_read.size(),
        "the program has no fake-quantized weight. Call prepare_qat() first");
  drop_unread_weights(model, was_read);
  make_weight_names_unique(model);
  list_operators(model);
  return model;
}

}  // namespace taper::detail
