#include "text/execution/positions.h"

#include <taper/ops.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <ranges>

#include "graph/node_builder.h"

namespace taper::text {
namespace {

constexpr int64_t kProbeLength = 7;
constexpr int64_t kFirstTableLength = 64;
// Models hide a key by adding this or less to its score.
constexpr double kHidingBias = -9000;
constexpr double kHidden = -std::numeric_limits<double>::infinity();

Values as_values(const TensorList& tensors) { return {tensors.begin(), tensors.end()}; }

bool is_same_or_both_absent(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined()) return a.defined() == b.defined();
  return symbol_of(a) != kNoSymbol ? symbol_of(a) == symbol_of(b) : is_same(a, b);
}

// Whether the node only repeats its operand, or gives it more dimensions in front, as broadcasting would.
bool only_broadcasts(const Node& node) {
  const std::optional<nodes::unsqueeze> unsqueeze = match<nodes::unsqueeze>(node);
  if (!unsqueeze) return calls<nodes::expand>(node);
  const int64_t rank = node.result().dim();
  return rank <= 4 && is_constant(unsqueeze->dim) && wrap_dim(unsqueeze->dim.value(), rank) < rank - 2;
}

bool is_pointwise_in_tensors(const Node& node) {
  const auto is_known = [](const Value& input) {
    return input.is<Tensor>() || input.is<TensorList>() || is_constant(input);
  };
  if (!node.op || !std::ranges::all_of(node.inputs, is_known)) return false;
  if (const std::optional<nodes::fused> fused = match<nodes::fused>(node))
    return !fused->program.has_reduction();
  return node.op->rules->map || node.op->has(Tag::identity) ||
         calls<nodes::_to_copy, nodes::apply_pointwise>(node);
}

// Returns the mask that applies both. `keep` is bool.
Tensor with_hidden(const Tensor& mask, const Tensor& keep) {
  if (!mask.defined()) return keep;
  return mask.dtype() == DType::bool_ ? bitwise_and(mask, keep) : where(keep, mask, kHidden);
}

Tensor causal_rows(ItemRange queries) {
  return arange(queries.end) <= arange(queries.begin, queries.end).unsqueeze(1);
}

}  // namespace

PositionTables::PositionTables(const Network& network, Side side, const TensorList& values,
                               int64_t max_length, bool checks_growth)
    : network_(network),
      side_(side),
      values_(values),
      max_length_(max_length),
      checks_growth_(checks_growth),
      interpreter_(slice_graph(network.graph(), network.graph().inputs, as_values(values))) {}

std::shared_ptr<const TensorList> PositionTables::at_least(int64_t length) const {
  const std::lock_guard lock(mutex_);
  if (length <= length_) return tables_;
  const auto doubled = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(length)));
  const int64_t capacity = std::max(length, std::min(std::max(doubled, kFirstTableLength), max_length_));
  TensorList tables = as_tensors(interpreter_.run(network_.placeholders(side_, capacity)));
  for (size_t i = 0; i < tables.size(); ++i) {
    const Shape axes = network_.token_axes(values_[i], side_);
    for (const int64_t axis : axes)
      require_for_packing(tables[i].size(axis) == capacity, network_.producer(values_[i]),
                          "a size does not follow the length");
    if (!checks_growth_ || !tables_) continue;
    const Tensor start = tables[i].narrow(axes[0], 0, length_).to(DType::float64);
    check(allclose(start, (*tables_)[i].to(DType::float64), 1e-4, 1e-4, true),
          "this model encodes positions in another way beyond {} tokens, so its cache cannot go on. Load it "
          "with "
          "max_length={}",
          length_, length_);
  }
  tables_ = std::make_shared<const TensorList>(std::move(tables));
  length_ = capacity;
  return tables_;
}

bool AttentionMask::Arguments::operator==(const Arguments& other) const {
  return is_same_or_both_absent(mask, other.mask) && is_same_or_both_absent(keep, other.keep) &&
         is_causal == other.is_causal;
}

AttentionMask::Leaves AttentionMask::find_leaves(const Network& network, Side side,
                                                 const Arguments& arguments) {
  Graph graph{.nodes = {}, .pinned = std::vector<bool>(network.graph().symbol_count())};
  Leaves leaves;
  std::vector<bool> is_needed(graph.symbol_count());
  const Values results{arguments.mask, arguments.keep};
  const auto need = [&](const Values& values) {
    for (const Value& value : values) {
      for_tensors(value, [&](const Tensor& t) {
        if (symbol_of(t) == kNoSymbol || is_needed[symbol_of(t)]) return;
        is_needed[symbol_of(t)] = true;
        const Node* node = network.producer(t);
        const bool is_for_pairs = network.token_axes(t, side).size() == 2;
        if (!node || !is_for_pairs || !(only_broadcasts(*node) || is_pointwise_in_tensors(*node)))
          leaves.values.push_back(t);
      });
    }
  };
  need(results);
  for (const Node& original : network.graph().nodes | std::views::reverse) {
    if (!has_one_tensor_result(original) || !is_needed[symbol_of(original.result())]) continue;
    if (std::ranges::any_of(leaves.values,
                            [&](const Tensor& t) { return symbol_of(t) == symbol_of(original.result()); }))
      continue;
    Node& node = graph.nodes.emplace_back(original);
    if (only_broadcasts(node)) set_call(node, nodes::alias{.self = self_tensor(node)});
    need(node.inputs);
  }
  std::ranges::reverse(graph.nodes);
  leaves.graph = slice_graph(graph, as_values(leaves.values), results);
  return leaves;
}

AttentionMask::AttentionMask(const Network& network, Side side, const Arguments& arguments,
                             int64_t max_length)
    : AttentionMask(network, side, arguments, max_length, find_leaves(network, side, arguments)) {}

AttentionMask::AttentionMask(const Network& network, Side side, const Arguments& arguments,
                             int64_t max_length, Leaves leaves)
    : arguments_(arguments),
      leaves_(network, side, leaves.values, max_length, /*checks_growth=*/false),
      combine_(std::move(leaves.graph)),
      probe_length_(std::min(kProbeLength, max_length)) {
  for (const Tensor& leaf : leaves.values) token_axes_.push_back(network.token_axes(leaf, side));
}

Tensor AttentionMask::rows(ItemRange queries) const {
  const std::shared_ptr<const TensorList> tables = leaves_.at_least(queries.end);
  Values operands;
  for (size_t i = 0; i < tables->size(); ++i) {
    Tensor leaf = (*tables)[i];
    for (const int64_t axis : token_axes_[i])
      leaf = axis == leaf.dim() - 1 ? leaf.narrow(axis, 0, queries.end)
                                    : leaf.narrow(axis, queries.begin, queries.size());
    operands.emplace_back(leaf);
  }
  const Values results = combine_.run(operands);
  Tensor mask = results[0].as<Tensor>();
  if (mask.defined() && mask.dtype() != DType::bool_) mask = mask.to(DType::float32);
  if (!results[1].is_none()) mask = with_hidden(mask, results[1].get<Tensor>());
  if (arguments_.is_causal && queries.size() > 1) mask = with_hidden(mask, causal_rows(queries));
  return mask;
}

bool AttentionMask::hides_the_future() const {
  const Tensor mask = rows({0, probe_length_});
  if (!mask.defined()) return false;
  const Tensor is_hidden = mask.dtype() == DType::bool_ ? bitwise_not(mask) : mask <= kHidingBias;
  return is_nonzero(bitwise_or(is_hidden, causal_rows({0, probe_length_})).all());
}

bool AttentionMask::is_neutral() const {
  const Tensor mask = rows({0, probe_length_});
  return !mask.defined() || is_nonzero((mask.dtype() == DType::bool_ ? mask : eq(mask, 0)).all());
}

}  // namespace taper::text
