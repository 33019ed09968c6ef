#include "quantization/constants.h"

#include "graph/aliases.h"
#include "graph/interpreter.h"
#include "runtime/state.h"

namespace taper::detail {

Constants::Constants(const Exported& model)
    : weights_(model.graph.symbol_count()), sources_(weights_.size()), producers_(weights_.size()) {
  const Storages state = find_state(model, model.graph);
  const Aliases aliases(model.graph);
  std::vector<bool> varies(weights_.size(), true);
  for (size_t i = 0; i < model.weights.size(); ++i) {
    const Symbol symbol = symbol_of(model.graph.inputs[i]);
    if (state.contains(storage_of(model.weights[i].tensor))) continue;
    varies[symbol] = false;
    weights_[symbol] = model.weights[i].tensor;
    sources_[symbol] = &model.weights[i];
  }
  for (const Node& node : model.graph.nodes) {
    bool is_fixed =
        node.op && !node.op->has(Tag::random) && !node.op->custom && !node.autocast && !writes(node);
    const Weight* source = nullptr;
    for_symbols(node.inputs, [&](Symbol s) {
      is_fixed = is_fixed && !varies[s];
      source = source ? source : sources_[s];
    });
    is_fixed =
        is_fixed && std::ranges::none_of(node.outputs, [&](const Value& v) { return aliases.is_written(v); });
    for_symbols(node.outputs, [&](Symbol s) {
      varies[s] = !is_fixed;
      sources_[s] = is_fixed ? source : nullptr;
      producers_[s] = &node;
    });
  }
}

const Weight* Constants::source_of(const Tensor& t) const {
  return symbol_of(t) == kNoSymbol ? nullptr : sources_[symbol_of(t)];
}

Tensor Constants::value_of(const Tensor& t) const {
  if (!source_of(t)) return {};
  if (!producer(t)) return weights_[symbol_of(t)].get<Tensor>();
  std::set<const Node*> needed{producer(t)};  // In the graph's order.
  for (auto node = needed.rbegin(); node != needed.rend(); ++node) {
    for_symbols((*node)->inputs, [&](Symbol s) {
      if (producers_[s]) needed.insert(producers_[s]);
    });
  }
  Graph part{.outputs = {t}, .nodes = {}, .pinned = std::vector<bool>(weights_.size())};
  for (const Node* node : needed) substitute_all(part.nodes.emplace_back(*node).inputs, weights_);
  return Interpreter(std::move(part)).run({})[0].get<Tensor>();
}

}  // namespace taper::detail
