#include "compiler/rewriter.h"

#include <taper/ops.h>

#include <map>
#include <set>

#include "graph/capture.h"

namespace taper::detail {
namespace {

// A ref that is longer than this is a loop over some size, which a plan unrolls as well.
constexpr size_t kLongestRef = 256;

// The tensors and numbers in `values`, with None for an undefined one.
Values flattened(const Values& values) {
  Values leaves;
  for (const Value& value : values) {
    if (value.is<TensorList>())
      leaves.insert(leaves.end(), value.get<TensorList>().begin(), value.get<TensorList>().end());
    else
      leaves.push_back(value);
  }
  return leaves;
}

}  // namespace

void inherit(Node& made, const Node& source) {
  made.module = source.module;
  made.origin = source.origin ? source.origin : source.op;
  // Autocast does not reach the products inside such an operator either.
  const bool is_shielded =
      source.op->has(Tag::autocast_float | Tag::autocast_whole) && made.op->has(Tag::autocast_low);
  made.is_exact = made.is_exact || source.is_exact || is_shielded;
}

Rewriter::Rewriter(Graph& graph)
    : graph_(graph), aliases_(graph), replacements_(graph.symbol_count()), readers_(graph.symbol_count()) {
  const auto count = [&](Symbol symbol) { ++readers_[symbol]; };
  for (const Node& node : graph.nodes) for_symbols(node.inputs, count);
  for_symbols(graph.outputs, count);
}

void Rewriter::run(FunctionRef<bool(Node&)> visit) {
  nodes_.reserve(graph_.nodes.size());
  for (Node& node : graph_.nodes) {
    substitute_all(node.inputs, replacements_);
    const size_t first = nodes_.size();
    visited_ = &node;
    consulted_.clear();
    if (node.op && !node.autocast && visit(node))
      pass_on_places(node, first);
    else
      add(std::move(node));
  }
  visited_ = nullptr;
  substitute_all(graph_.outputs, replacements_);
  graph_.nodes = std::move(nodes_);
}

void Rewriter::pass_on_places(const Node& replaced, size_t first_added) {
  const std::span added = std::span(nodes_).subspan(first_added);
  if (added.empty() || !replaced.places) return;
  std::map<int64_t, int64_t, std::greater<>> lost;  // By node, how many readers its result has lost.
  const auto count_reads = [&](const Node& reader, int change) {
    for_symbols(reader.inputs, [&](Symbol symbol) {
      if (symbol < std::ssize(producers_) && producers_[symbol] >= 0) lost[producers_[symbol]] += change;
    });
  };
  count_reads(replaced, 1);
  for (const Node& node : added) count_reads(node, -1);
  SourceInfos places = replaced.places;
  for (size_t steps = 0; !lost.empty() && steps < 4 * kMaxSources; ++steps) {
    const auto [index, reads] = *lost.begin();
    lost.erase(lost.begin());
    const Node& node = nodes_[index];
    if (node.outputs.size() != 1 || !node.outputs[0].is<Tensor>() ||
        reads < std::max<int64_t>(readers(node.result()), 1))
      continue;
    places = joined(node.places, places);
    count_reads(node, 1);
  }
  for (Node& node : added) node.places = joined(node.places, places);
}

void Rewriter::add(Node node) {
  producers_.resize(graph_.symbol_count(), -1);
  for_symbols(node.outputs, [&](Symbol symbol) { producers_[symbol] = std::ssize(nodes_); });
  if (writes(node)) last_write_ = std::ssize(nodes_);
  nodes_.push_back(std::move(node));
}

void Rewriter::forward(const Value& from, const Value& to) {
  replacements_[symbol_of(from)] = to;
  readers_.resize(graph_.symbol_count(), 1);
  if (symbol_of(to) != kNoSymbol) readers_[symbol_of(to)] += readers_[symbol_of(from)];
}

// `result` stands for a tensor that had memory of its own. If it is a view of an older value, and that could
// show, it is copied.
void Rewriter::copy_if_shared(const Value& declared, Value& result, const std::vector<Node>& added) const {
  Value base = result;
  for (auto node = added.rbegin(); node != added.rend(); ++node) {
    bool makes_base = false;
    for_symbols(node->outputs, [&](Symbol symbol) { makes_base = makes_base || symbol == symbol_of(base); });
    if (makes_base && !may_alias(*node->op)) return;
    if (makes_base) base = node->inputs[0];
  }
  const bool could_show =
      aliases_.may_change(base) || aliases_.is_written(declared) || aliases_.reaches_output(declared);
  if (result.is<Tensor>() && !is_constant(base) && could_show) result = result.get<Tensor>().clone();
}

// Of the nodes that lie between the replaced one and what the added ones read.
bool Rewriter::absorbs_exact_node(const Node& replaced, const std::vector<Node>& added) const {
  if (std::ranges::none_of(consulted_, [&](int64_t index) { return nodes_[index].is_exact; })) return false;
  std::set<Symbol> still_read;
  for (const Node& node : added) for_symbols(node.inputs, [&](Symbol symbol) { still_read.insert(symbol); });
  std::set<Symbol> absorbed;
  const auto absorb = [&](Symbol symbol) {
    if (!still_read.contains(symbol)) absorbed.insert(symbol);
  };
  for_symbols(replaced.inputs, absorb);
  for (const int64_t index : std::set<int64_t, std::greater<>>(consulted_.begin(), consulted_.end())) {
    const Node& node = nodes_[index];
    if (!absorbed.contains(symbol_of(node.result()))) continue;
    if (node.is_exact) return true;
    for_symbols(node.inputs, absorb);
  }
  return false;
}

bool Rewriter::replace(const Node& node, FunctionRef<Values()> body, Capture::Depth depth) {
  const int64_t first_symbol = graph_.symbol_count();
  std::vector<Node> added;
  const Values declared = flattened(node.outputs);
  Values results;
  try {
    const Capture capture(graph_, added, depth);
    results = flattened(body());
    for (size_t i = 0; !may_alias(*node.op) && i < std::min(declared.size(), results.size()); ++i)
      copy_if_shared(declared[i], results[i], added);
  } catch (const Undecided&) {
    return false;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return false;  // A run raises it again, if it is real.
  }
  if (added.size() > kLongestRef || results.size() < declared.size() || std::ranges::any_of(added, writes))
    return false;
  for (size_t i = 0; i < declared.size(); ++i) {
    if (symbol_of(declared[i]) != kNoSymbol && declared[i].is<Tensor>() != results[i].is<Tensor>())
      return false;
  }
  const bool is_exact = absorbs_exact_node(node, added);
  // A new result takes the old one's place, which knows its pinned order and which sizes are fixed.
  for (size_t i = 0; i < declared.size(); ++i) {
    const Symbol symbol = symbol_of(results[i]);
    if (symbol_of(declared[i]) == kNoSymbol) continue;
    replacements_.resize(graph_.symbol_count());
    if (symbol >= first_symbol && replacements_[symbol].is_none())
      replacements_[symbol] = declared[i];
    else
      forward(declared[i], symbol >= first_symbol ? replacements_[symbol] : results[i]);
  }
  for (Node& part : added) {
    substitute_all(part.inputs, replacements_);
    substitute_all(part.outputs, replacements_);
    part.places = nullptr;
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
  for (; learned_ < nodes_.size(); ++learned_) sizes_.learn(nodes_[learned_]);
  if (visited_) sizes_.learn(*visited_);
  return sizes_;
}

Node* Rewriter::producer(const Tensor& t) {
  const Symbol symbol = t.defined() ? symbol_of(t) : kNoSymbol;
  if (symbol == kNoSymbol || symbol >= std::ssize(producers_) || producers_[symbol] <= last_write_)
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
  for (int64_t i = std::ssize(nodes_) - 1; i > std::max(last_write_, std::ssize(nodes_) - 64); --i) {
    if (nodes_[i].op == &op) return nodes_[i].outputs.size() == 1 ? producer(nodes_[i].result()) : nullptr;
  }
  return nullptr;
}

int64_t Rewriter::readers(const Tensor& t) const {
  const Symbol symbol = symbol_of(t);
  return symbol != kNoSymbol && symbol < std::ssize(readers_) ? readers_[symbol] : 1;
}

}  // namespace taper::detail
