#include "text/execution/packed_layers.h"

#include <taper/ops.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/thread_pool.h"
#include "graph/node_builder.h"
#include "text/execution/half_weights.h"

namespace taper::text {
namespace {

// A fill that is this low hides a key.
constexpr double kHidingFill = -9000;

Tensor as_index(std::span<const int64_t> values) {
  return from_blob(const_cast<int64_t*>(values.data()), {std::ssize(values)});
}

// Writes a sequence's tokens from `first` on into the network's inputs, starting at `row`.
void fill_inputs(const Network& network, Side side, Values& inputs, const PackedSequence& sequence,
                 int64_t first, int64_t row) {
  using Role = Network::Input::Role;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto [role, own_side] = network.inputs()[i];
    if (own_side != side) continue;
    int64_t* const out = pointer<int64_t>(inputs[i].get<Tensor>()) + row;
    if (role == Role::ids) std::ranges::copy(sequence.tokens.subspan(first), out);
    if (role == Role::type_ids && !sequence.type_ids.empty())
      std::ranges::copy(sequence.type_ids.subspan(first), out);
  }
}

}  // namespace

Values inputs_for(const Network& network, Side side, const PackedSequence& sequence) {
  Values inputs = network.placeholders(side, std::ssize(sequence.tokens));
  fill_inputs(network, side, inputs, sequence, 0, 0);
  return inputs;
}

PackedLayers::PackedLayers(const Network& network, Side side, const TensorList& outputs, bool is_cached,
                           int64_t max_length)
    : network_(network), side_(side), is_cached_(is_cached), max_length_(max_length) {
  Graph graph = network.graph();
  graph.outputs = {outputs.begin(), outputs.end()};
  const Tensor step = graph.add_tensor(allocate({{sizeof(AttentionStep)}, DType::uint8}, /*meta=*/true), 0);

  std::vector<bool> is_needed(graph.symbol_count());
  const auto need = [&](Symbol symbol) { is_needed[symbol] = true; };
  for_symbols(graph.outputs, need);
  size_t cut = 0;
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    Node& node = graph.nodes[i];
    bool runs = false;
    for (const Value& output : node.outputs) {
      if (output.is<Scalar>() && !is_constant(output)) runs = runs || is_needed[symbol_of(output)];
      for_tensors(output, [&](const Tensor& t) {
        runs = (is_needed[symbol_of(t)] && !becomes_input(node, t)) || runs;
      });
    }
    if (!runs) continue;
    if (calls<nodes::attention>(node)) {
      replace_attention(node, step);
      cut = std::max(cut, i + 1);
    }
    for_symbols(node.inputs, need);
  }
  require_for_packing(!layers_.empty(), nullptr, "it has no attention that Taper recognizes");

  Values inputs = graph.inputs;
  inputs.insert(inputs.end(), table_values_.begin(), table_values_.end());
  inputs.insert(inputs.end(), running_values_.begin(), running_values_.end());
  tables_.emplace(network, side, table_values_, max_length, /*checks_growth=*/true);
  if (!running_values_.empty())
    running_.emplace(
        slice_graph(network.graph(), graph.inputs, {running_values_.begin(), running_values_.end()}));

  std::optional<std::vector<RowValue>> across = values_across(graph, cut, inputs);
  if (!across) across = values_across(graph, graph.nodes.size(), inputs);
  require_for_packing(across.has_value(), nullptr, "its result has no row for each token");
  tail_inputs_ = std::move(*across);
  Values handed_over;
  for (const RowValue& input : tail_inputs_) handed_over.emplace_back(input.value);
  inputs.emplace_back(step);
  body_.emplace(slice_graph(graph, inputs, handed_over), is_cached);
  tail_.emplace(slice_graph(graph, handed_over, graph.outputs), is_cached);
}

PackedLayers::Part::Part(const Graph& graph, bool decodes) : any_rows_(graph, /*optimized=*/true, Device()) {
  if (std::optional<Graph> halved = decodes ? with_half_weights(graph) : std::nullopt)
    few_rows_.emplace(std::move(*halved), /*optimized=*/true, Device());
}

Values PackedLayers::Part::run(const Values& inputs, int64_t rows) const {
  return (few_rows_ && rows <= kMaxRowsForHalfWeights ? *few_rows_ : any_rows_).run(inputs);
}

// Decides about a value that the graph needs.
bool PackedLayers::becomes_input(const Node& node, const Tensor& result) {
  const Shape axes = network_.token_axes(result, side_);
  require_for_packing(axes.size() < 2, &node,
                      "it relates pairs of tokens outside an attention that Taper recognizes");
  require_for_packing(
      side_ == Side::source || !network_.reads(result, Side::source) || network_.reads(result, Side::target),
      &node, "the decoder reads the encoder outside cross-attention");
  if (axes.empty()) return false;
  if (!network_.reads_content(result)) {
    table_values_.push_back(result);
    return true;
  }
  if (!calls<nodes::cumsum>(node) || network_.reads_features(result)) return false;
  running_values_.push_back(result);
  return true;
}

void PackedLayers::replace_attention(Node& node, const Tensor& step) {
  const auto a = arguments_of<nodes::attention>(node);
  const int64_t rank = a.query.dim();
  const auto has_token_rows = [&](const Tensor& t) {
    return t.dim() == rank && network_.token_axes(t, side_) == Shape{rank - 2};
  };
  const bool is_cross =
      side_ == Side::target && network_.reads(a.key, Side::source) && !network_.reads(a.key, Side::target);
  require_for_packing((rank == 3 || rank == 4) && a.query.dtype() == DType::float32 &&
                          has_token_rows(a.query) && a.key.dim() == rank && a.value.dim() == rank &&
                          (is_cross ? !network_.reads(a.value, Side::target)
                                    : has_token_rows(a.key) && has_token_rows(a.value)),
                      &node, "its attention is not in float32 over whole sequences");
  require_for_packing(are_constant(a.is_causal, a.fill, a.may_round, a.cap) &&
                          (!a.scale || is_constant(*a.scale)) && !network_.reads_content(a.attn_mask) &&
                          !network_.reads_content(a.keep) &&
                          (!a.keep.defined() || a.fill.value() <= kHidingFill),
                      &node, "its attention's mask depends on more than positions");

  const int64_t heads = network_.size_in_one(a.key, rank - 3);
  const int64_t key_features = a.key.size(-1);
  const int64_t value_features = a.value.size(-1);
  require_for_packing(heads > 0 && key_features > 0 && value_features > 0, &node,
                      "its attention has no heads");
  AttentionLayer layer{.kind = AttentionLayer::Kind::uncached,
                       .cache = {heads, key_features, value_features, network_.has_low_precision()},
                       .scale = static_cast<float>(a.scale ? a.scale->value() : 1 / std::sqrt(key_features)),
                       .cap = static_cast<float>(a.cap.value()),
                       .may_round = a.may_round.value(),
                       .mask = 0};
  const AttentionMask::Arguments mask{a.attn_mask, a.keep, a.is_causal.value()};
  if (is_cross) {
    require_for_packing(AttentionMask(network_, side_, mask, max_length_).is_neutral(), &node,
                        "its cross-attention has a bias");
    layer.kind = AttentionLayer::Kind::cross;
    layer.cache = source_layout_.add(layer.cache);
    source_values_.insert(source_values_.end(), {a.key, a.value});
  } else {
    layer.mask = mask_index(mask);
    if (is_cached_) {
      layer.kind = AttentionLayer::Kind::cached;
      layer.cache = cache_layout_.add(layer.cache);
    }
  }
  make_packed_attention(node, step, std::ssize(layers_), is_cross ? Tensor() : a.key,
                        is_cross ? Tensor() : a.value);
  layers_.push_back(layer);
}

size_t PackedLayers::mask_index(const AttentionMask::Arguments& arguments) {
  const auto found = std::ranges::find(masks_, arguments, &AttentionMask::arguments);
  if (found != masks_.end()) return found - masks_.begin();
  const AttentionMask& mask = masks_.emplace_back(network_, side_, arguments, max_length_);
  require_for_packing(!is_cached_ || mask.hides_the_future(), nullptr, "its attention is not causal");
  return masks_.size() - 1;
}

// Returns the values that the nodes from `cut` on must be given. Sizes, and what follows from them, are
// computed again for the chosen rows. It returns nothing if the rows of some value cannot be told apart.
std::optional<std::vector<PackedLayers::RowValue>> PackedLayers::values_across(const Graph& graph, size_t cut,
                                                                               const Values& inputs) const {
  std::vector<bool> is_input(graph.symbol_count());
  for_symbols(inputs, [&](Symbol symbol) { is_input[symbol] = true; });
  std::vector<RowValue> across;
  std::vector<bool> is_seen(graph.symbol_count());
  std::vector<bool> is_computed(graph.symbol_count());
  bool is_possible = true;
  const auto need = [&](const Values& values) {
    for (const Value& value : values) {
      for_tensors(value, [&](const Tensor& t) {
        if (symbol_of(t) == kNoSymbol || is_seen[symbol_of(t)]) return;
        const Node* node = network_.producer(t);
        const bool is_early = node && node < network_.graph().nodes.data() + cut && network_.reads_content(t);
        if (!is_input[symbol_of(t)] && !is_early) return;
        is_seen[symbol_of(t)] = true;
        across.push_back({t, network_.row_axis(t, side_)});
        is_possible = is_possible && (across.back().axis || !node);
      });
      for_symbols(value, [&](Symbol symbol) { is_computed[symbol] = !is_seen[symbol]; });
    }
  };
  need(graph.outputs);
  for (const Node& node : graph.nodes | std::views::reverse) {
    bool runs = false;
    for_symbols(node.outputs, [&](Symbol symbol) { runs = runs || is_computed[symbol]; });
    if (runs) need(node.inputs);
  }
  return is_possible ? std::optional(std::move(across)) : std::nullopt;
}

AttentionStep PackedLayers::describe_step(std::span<const PackedSequence> sequences) const {
  AttentionStep step{layers_};
  step.sequences.reserve(sequences.size());
  int64_t row = 0;
  for (const PackedSequence& sequence : sequences) {
    const ItemRange positions{sequence.cached, std::ssize(sequence.tokens)};
    const ItemRange rows{row, row + positions.size()};
    row = rows.end;
    QueryGroup& group = step.sequences.emplace_back(QueryGroup{rows, positions.end, sequence.pages});
    for (const AttentionMask& mask : masks_) group.masks.emplace_back(mask.rows(positions), positions);
    if (source_values_.empty()) continue;
    check(sequence.source, "this model needs an input for its encoder");
    // Beams read their source together.
    if (!step.sources.empty() && step.sources.back().pages == &sequence.source->pages)
      step.sources.back().rows.end = rows.end;
    else
      step.sources.push_back({rows, sequence.source->length, &sequence.source->pages});
  }
  return step;
}

Values PackedLayers::pack_inputs(std::span<const PackedSequence> sequences, int64_t rows) const {
  Values inputs = network_.placeholders(side_, rows);
  std::vector<int64_t> positions;
  positions.reserve(rows);
  std::vector<TensorList> running(running_values_.size());
  int64_t longest = 0;
  for (const PackedSequence& sequence : sequences) {
    const int64_t length = std::ssize(sequence.tokens);
    fill_inputs(network_, side_, inputs, sequence, sequence.cached, std::ssize(positions));
    for (int64_t position = sequence.cached; position < length; ++position) positions.push_back(position);
    longest = std::max(longest, length);
    if (!running_) continue;
    const Values whole = running_->run(inputs_for(network_, side_, sequence));
    for (size_t i = 0; i < whole.size(); ++i) {
      const int64_t axis = network_.token_axes(running_values_[i], side_)[0];
      running[i].push_back(whole[i].get<Tensor>().narrow(axis, sequence.cached, length - sequence.cached));
    }
  }
  const std::shared_ptr<const TensorList> tables = tables_->at_least(longest);
  const Tensor index = as_index(positions);
  for (size_t i = 0; i < tables->size(); ++i)
    inputs.emplace_back((*tables)[i].index_select(network_.token_axes(table_values_[i], side_)[0], index));
  for (size_t i = 0; i < running.size(); ++i)
    inputs.emplace_back(cat(running[i], network_.token_axes(running_values_[i], side_)[0]));
  return inputs;
}

TensorList PackedLayers::run(std::span<const PackedSequence> sequences,
                             std::optional<std::span<const int64_t>> rows) const {
  const Team team;
  const AttentionStep step = describe_step(sequences);
  const int64_t all_rows = step.sequences.back().rows.end;
  Values inputs = pack_inputs(sequences, all_rows);
  inputs.emplace_back(step_tensor(step));
  Values across = body_->run(inputs, all_rows);
  if (rows && rows->empty()) return {};
  if (rows && std::ssize(*rows) < all_rows) {
    const Tensor index = as_index(*rows);
    for (size_t i = 0; i < across.size(); ++i) {
      if (const std::optional<int64_t> axis = tail_inputs_[i].axis)
        across[i] = across[i].get<Tensor>().index_select(*axis, index);
    }
  }
  return as_tensors(tail_->run(across, rows ? std::ssize(*rows) : all_rows));
}

}  // namespace taper::text
