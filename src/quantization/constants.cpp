#include "quantization/constants.h"

#include <set>

#include "graph/aliases.h"
#include "graph/interpreter.h"
#include "runtime/state.h"

namespace taper::detail {
namespace {

// Whether the node's results would be constant if its arguments were.
bool is_pure(const Node& node, const Aliases& aliases) {
  if (!node.op || node.op->has(Tag::random) || node.op->custom || node.autocast || writes(node)) return false;
  return std::ranges::none_of(node.outputs, [&](const Value& v) { return aliases.is_written(v); });
}

}  // namespace

ConstantValues::ConstantValues(const Exported& model)
    : weights_(model.graph.symbol_count()), sources_(weights_.size()), producers_(weights_.size()) {
  const Storages state = find_state(model, model.graph);
  const Aliases aliases(model.graph);
  std::vector<bool> is_fixed(weights_.size());
  for (size_t i = 0; i < model.weights.size(); ++i) {
    const Weight& weight = model.weights[i];
    if (state.contains(storage_of(weight.tensor))) continue;
    const Symbol symbol = symbol_of(model.graph.inputs[i]);
    is_fixed[symbol] = true;
    weights_[symbol] = weight.tensor;
    sources_[symbol] = &weight;
  }
  for (const Node& node : model.graph.nodes) {
    bool has_fixed_results = is_pure(node, aliases);
    const Weight* source = nullptr;
    for_symbols(node.inputs, [&](Symbol symbol) {
      has_fixed_results = has_fixed_results && is_fixed[symbol];
      if (!source) source = sources_[symbol];
    });
    for_symbols(node.outputs, [&](Symbol symbol) {
      is_fixed[symbol] = has_fixed_results;
      sources_[symbol] = has_fixed_results ? source : nullptr;
      producers_[symbol] = &node;
    });
  }
}

const Weight* ConstantValues::source_of(const Tensor& t) const {
  return symbol_of(t) == kNoSymbol ? nullptr : sources_[symbol_of(t)];
}

const Node* ConstantValues::producer(const Tensor& t) const {
  return symbol_of(t) == kNoSymbol ? nullptr : producers_[symbol_of(t)];
}

Tensor ConstantValues::value_of(const Tensor& t) const {
  if (!source_of(t)) return {};
  if (!producer(t)) return weights_[symbol_of(t)].get<Tensor>();
  // The nodes lie in one vector, so the set has them in the graph's order. Walking it backwards therefore
  // also reaches the producers that are inserted on the way.
  std::set<const Node*> needed{producer(t)};
  for (auto node = needed.rbegin(); node != needed.rend(); ++node) {
    for_symbols((*node)->inputs, [&](Symbol symbol) {
      if (producers_[symbol]) needed.insert(producers_[symbol]);
    });
  }
  Graph subgraph{.outputs = {t}, .nodes = {}, .pinned = std::vector<bool>(weights_.size())};
  for (const Node* node : needed) {
    subgraph.nodes.push_back(*node);
    substitute_all(subgraph.nodes.back().inputs, weights_);
  }
  return Interpreter(std::move(subgraph)).run({})[0].get<Tensor>();
}

}  // namespace taper::detail
