#include "compiler/passes.h"
#include "graph/aliases.h"

namespace taper::detail {
namespace {

// A result this much larger than its operands is cheaper to compute again than to keep.
constexpr int64_t kMaxGrowth = int64_t{64} << 20;

int64_t bytes_of(const Values& values) {
  int64_t total = 0;
  for (const Value& value : values) for_tensors(value, [&](const Tensor& t) { total += nbytes(t); });
  return total;
}

bool record(const Value& declared, const Value& result, Values& replacements) {
  if (symbol_of(declared) != kNoSymbol) replacements[symbol_of(declared)] = result;
  if (!declared.is<TensorList>()) return true;
  const auto& names = declared.get<TensorList>();
  if (!result.is<TensorList>() || result.get<TensorList>().size() != names.size()) return false;
  for (size_t i = 0; i < names.size(); ++i) replacements[symbol_of(names[i])] = result.get<TensorList>()[i];
  return true;
}

}  // namespace

void fold_constants(Graph& graph) {
  const Aliases aliases(graph);
  rewrite(graph, [&](Node& node, std::vector<Node>& nodes, Values& replacements) {
    bool folded =
        std::ranges::all_of(node.inputs, is_constant) && !node.op->has(Tag::random) && !writes(node) &&
        std::ranges::none_of(node.outputs, [&](const Value& v) { return aliases.has_visible_layout(v); }) &&
        bytes_of(node.outputs) <= bytes_of(node.inputs) + kMaxGrowth;
    Values results;
    try {
      if (folded) call(*node.op, node.inputs, results);
    } catch (const Error&) {
      folded = false;  // A run reports it, with the node's place in the model.
    }
    folded = folded && results.size() >= node.outputs.size();
    for (size_t i = 0; folded && i < node.outputs.size(); ++i)
      folded = record(node.outputs[i], results[i], replacements);
    if (!folded) nodes.push_back(std::move(node));
  });
}

}  // namespace taper::detail
