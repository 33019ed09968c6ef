#include "compiler/rewriter.h"

#include <taper/ops.h>

#include <map>
#include <set>

#include "graph/node_builder.h"

namespace taper::detail {
namespace {

// A replacement with more nodes than this is a loop over some size. It stays one node, which a plan unrolls.
constexpr size_t kMaxReplacementNodes = 256;
// How many nodes back last() looks.
constexpr int64_t kMaxLookBack = 64;

// Replaces each list of tensors with its elements. An undefined tensor becomes None.
Values flatten_lists(const Values& values) {
  Values leaves;
  for (const Value& value : values) {
    if (value.is<TensorList>())
      leaves.insert(leaves.end(), value.get<TensorList>().begin(), value.get<TensorList>().end());
    else
      leaves.push_back(value);
  }
  return leaves;
}

bool defines_symbol(const Node& node, Symbol wanted) {
  bool found = false;
  for_symbols(node.outputs, [&](Symbol symbol) { found = found || symbol == wanted; });
  return found;
}

// Whether there is a result for each declared one, with tensors for tensors and numbers for numbers.
bool can_stand_for(const Values& results, const Values& declared) {
  if (results.size() < declared.size()) return false;
  for (size_t i = 0; i < declared.size(); ++i) {
    if (symbol_of(declared[i]) != kNoSymbol && declared[i].is<Tensor>() != results[i].is<Tensor>())
      return false;
  }
  return true;
}

}  // namespace

void inherit(Node& made, const Node& source) {
  made.module = source.module;
  made.origin = source.origin ? source.origin : source.op;
  // Autocast leaves some operators in float32, and so must not lower the matmuls that they decompose into.
  const bool is_shielded =
      source.op->has(Tag::autocast_float | Tag::autocast_whole) && made.op->has(Tag::autocast_low);
  made.is_exact = made.is_exact || source.is_exact || is_shielded;
}

Tensor add_retyped(Graph& graph, const Tensor& like, DType dtype) {
  return graph.add_tensor(allocate({like.shape(), dtype, like.strides()}, true), like.impl_().dynamic_dims);
}

Tensor add_tensor_like(Graph& graph, const Tensor& like, const Shape& shape, DType dtype) {
  return graph.add_tensor(allocate({shape, dtype}, true), like.impl_().dynamic_dims);
}

Rewriter::Rewriter(Graph& graph)
    : graph_(graph), aliases_(graph), replacements_(graph.symbol_count()), readers_(graph.symbol_count()) {
  const auto count_read = [&](Symbol symbol) { ++readers_[symbol]; };
  for (const Node& node : graph.nodes) for_symbols(node.inputs, count_read);
  for_symbols(graph.outputs, count_read);
}

void Rewriter::run(FunctionRef<bool(Node&)> visit) {
  nodes_.reserve(graph_.nodes.size());
  for (Node& node : graph_.nodes) {
    substitute_all(node.inputs, replacements_);
    const size_t first_added = nodes_.size();
    visited_ = &node;
    consulted_.clear();
    const bool is_replaced = node.op && !node.autocast && visit(node);
    if (is_replaced)
      hand_on_source_info(node, first_added);
    else
      add(std::move(node));
  }
  visited_ = nullptr;
  substitute_all(graph_.outputs, replacements_);
  graph_.nodes = std::move(nodes_);
}

// Walks back from the replaced node to the nodes that have lost all their readers, as the added nodes now do
// their work too.
void Rewriter::hand_on_source_info(const Node& replaced, size_t first_added) {
  const std::span added = std::span(nodes_).subspan(first_added);
  if (added.empty() || !replaced.sources) return;
  std::map<int64_t, int64_t, std::greater<>> lost_reads;  // By the index of the producer, latest first.
  const auto count_reads = [&](const Node& reader, int change) {
    for_symbols(reader.inputs, [&](Symbol symbol) {
      if (symbol < std::ssize(producers_) && producers_[symbol] >= 0)
        lost_reads[producers_[symbol]] += change;
    });
  };
  count_reads(replaced, 1);
  for (const Node& node : added) count_reads(node, -1);

  SourceInfos sources = replaced.sources;
  for (size_t steps = 0; !lost_reads.empty() && steps < 4 * kMaxSources; ++steps) {
    const auto [index, reads] = *lost_reads.begin();
    lost_reads.erase(lost_reads.begin());
    const Node& node = nodes_[index];
    const bool is_dead = has_one_tensor_result(node) && reads >= std::max<int64_t>(readers(node.result()), 1);
    if (!is_dead) continue;
    sources = merge_sources(node.sources, sources);
    count_reads(node, 1);
  }
  for (Node& node : added) node.sources = merge_sources(node.sources, sources);
}

int64_t Rewriter::earliest_maker(const Value& value) const {
  int64_t earliest = std::ssize(nodes_);
  for_tensors(value, [&](const Tensor& t) {
    earliest = std::min(earliest, symbol_of(t) == kNoSymbol ? 0 : makers_[symbol_of(t)]);
  });
  return earliest;
}

// Notes whose memory the results of the next node have, and which nodes its writes make stale.
void Rewriter::note_memory(const Node& node) {
  const int64_t index = std::ssize(nodes_);
  makers_.resize(graph_.symbol_count());
  int64_t maker = node.op && !node.op->custom ? index : 0;
  if (node.op && !node.inputs.empty() && may_alias(*node.op))
    maker = std::min(maker, earliest_maker(self_of(node)));
  if (node.op)
    for_written(node, [&](const Value& target) { maker = std::min(maker, earliest_maker(target)); });
  for_symbols(node.outputs, [&](Symbol symbol) { makers_[symbol] = maker; });
  if (!writes(node)) return;
  for (; !stale_.empty() && stale_.back().end >= maker; stale_.pop_back())
    maker = std::min(maker, stale_.back().begin);
  stale_.push_back({maker, index + 1});
}

bool Rewriter::is_stale(int64_t index) const {
  const auto run = std::ranges::upper_bound(stale_, index, {}, &ItemRange::end);
  return run != stale_.end() && run->begin <= index;
}

void Rewriter::add(Node node) {
  producers_.resize(graph_.symbol_count(), -1);
  for_symbols(node.outputs, [&](Symbol symbol) { producers_[symbol] = std::ssize(nodes_); });
  note_memory(node);
  nodes_.push_back(std::move(node));
}

void Rewriter::forward(const Value& from, const Value& to) {
  replacements_[symbol_of(from)] = to;
  readers_.resize(graph_.symbol_count(), 1);
  if (symbol_of(to) != kNoSymbol) readers_[symbol_of(to)] += readers_[symbol_of(from)];
}

// `result` is to stand for `declared`, which had memory of its own. If `result` is a view of an older value,
// and a write or the caller could notice that, it is replaced with a copy.
void Rewriter::copy_if_shared(const Value& declared, Value& result, const std::vector<Node>& added) const {
  Value base = result;
  for (auto node = added.rbegin(); node != added.rend(); ++node) {
    if (!defines_symbol(*node, symbol_of(base))) continue;
    if (!may_alias(*node->op)) return;
    base = self_of(*node);
  }
  const bool is_noticeable =
      aliases_.may_change(base) || aliases_.is_written(declared) || aliases_.reaches_output(declared);
  if (result.is<Tensor>() && !is_constant(base) && is_noticeable) result = result.get<Tensor>().clone();
}

// The absorbed nodes are those between the replaced node and the values that the added nodes read. A pass can
// have found them only through producer(), so only those are searched.
bool Rewriter::absorbs_exact_node(const Node& replaced, const std::vector<Node>& added) const {
  if (std::ranges::none_of(consulted_, [&](int64_t index) { return nodes_[index].is_exact; })) return false;
  std::set<Symbol> still_read;
  for (const Node& node : added) for_symbols(node.inputs, [&](Symbol symbol) { still_read.insert(symbol); });
  std::set<Symbol> absorbed;
  const auto absorb = [&](Symbol symbol) {
    if (!still_read.contains(symbol)) absorbed.insert(symbol);
  };
  for_symbols(replaced.inputs, absorb);
  const std::set<int64_t, std::greater<>> latest_first(consulted_.begin(), consulted_.end());
  for (const int64_t index : latest_first) {
    const Node& node = nodes_[index];
    if (!absorbed.contains(symbol_of(node.result()))) continue;
    if (node.is_exact) return true;
    for_symbols(node.inputs, absorb);
  }
  return false;
}

// A new value takes on the symbol of the declared one, which knows its pinned layout and its static sizes. If
// the result is an older value or a constant, or already has such a symbol, the readers are redirected
// instead.
void Rewriter::bind_results(const Values& declared, const Values& results, Symbol first_new_symbol) {
  for (size_t i = 0; i < declared.size(); ++i) {
    if (symbol_of(declared[i]) == kNoSymbol) continue;
    replacements_.resize(graph_.symbol_count());
    const Symbol symbol = symbol_of(results[i]);
    if (symbol < first_new_symbol)
      forward(declared[i], results[i]);
    else if (replacements_[symbol].is_none())
      replacements_[symbol] = declared[i];
    else
      forward(declared[i], replacements_[symbol]);
  }
}

bool Rewriter::replace(const Node& node, FunctionRef<Values()> body, Capture::Depth depth) {
  const auto first_new_symbol = static_cast<Symbol>(graph_.symbol_count());
  const Values declared = flatten_lists(node.outputs);
  std::vector<Node> added;
  Values results;
  try {
    const Capture capture(graph_, added, depth);
    results = flatten_lists(body());
    if (!may_alias(*node.op)) {
      for (size_t i = 0; i < std::min(declared.size(), results.size()); ++i)
        copy_if_shared(declared[i], results[i], added);
    }
  } catch (const Undecided&) {
    return false;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return false;  // If the error is real, the node raises it again when the graph runs.
  }
  // A loss in blocks grows with the classes, and only in pieces can it read a packed weight.
  const bool is_too_long = added.size() > kMaxReplacementNodes && !calls<nodes::linear_softmax_loss>(node);
  if (is_too_long || std::ranges::any_of(added, writes) || !can_stand_for(results, declared)) return false;

  const bool is_exact = absorbs_exact_node(node, added);
  bind_results(declared, results, first_new_symbol);
  for (Node& part : added) {
    substitute_all(part.inputs, replacements_);
    substitute_all(part.outputs, replacements_);
    part.sources = nullptr;
    part.is_exact = is_exact;
    inherit(part, node);
    add(std::move(part));
  }
  return true;
}

bool Rewriter::rewrite(const Node& node, FunctionRef<Tensor()> body) {
  if (may_alias(*node.op) && aliases_.has_visible_sharing(node.outputs[0])) return false;
  return replace(node, [&] {
    const Tensor result = body();
    check(result.shape() == node.result().shape() && result.dtype() == node.result().dtype(),
          "the rewrite changes the result's shape or type");
    return Values{result};
  });
}

const Sizes& Rewriter::sizes() {
  for (; nodes_with_sizes_ < nodes_.size(); ++nodes_with_sizes_) sizes_.learn(nodes_[nodes_with_sizes_]);
  if (visited_) sizes_.learn(*visited_);
  return sizes_;
}

Node* Rewriter::producer(const Tensor& t) {
  const Symbol symbol = t.defined() ? symbol_of(t) : kNoSymbol;
  if (symbol == kNoSymbol || symbol >= std::ssize(producers_) || producers_[symbol] < 0 ||
      is_stale(producers_[symbol]))
    return nullptr;
  Node& node = nodes_[producers_[symbol]];
  if (!node.op || node.autocast || !node.outputs[0].is<Tensor>() || !is_same_value(node.result(), t))
    return nullptr;
  consulted_.push_back(producers_[symbol]);
  return &node;
}

Node* Rewriter::producer(const Tensor& t, const Op& op) {
  Node* node = producer(t);
  return node && node->op == &op ? node : nullptr;
}

Node* Rewriter::sole_producer(const Tensor& t) { return readers(t) == 1 ? producer(t) : nullptr; }

Node* Rewriter::last(const Op& op) {
  const int64_t too_early = std::max<int64_t>(-1, std::ssize(nodes_) - kMaxLookBack);
  for (int64_t i = std::ssize(nodes_) - 1; i > too_early; --i) {
    if (nodes_[i].op == &op) return nodes_[i].outputs.size() == 1 ? producer(nodes_[i].result()) : nullptr;
  }
  return nullptr;
}

int64_t Rewriter::readers(const Tensor& t) const {
  const Symbol symbol = symbol_of(t);
  return symbol != kNoSymbol && symbol < std::ssize(readers_) ? readers_[symbol] : 1;
}

}  // namespace taper::detail
