// Where two nodes call the same operator on the same arguments, has the readers of the second read the first.
#include <unordered_map>

#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"
#include "graph/key.h"

namespace taper::detail {
namespace {

// Whether the node's results depend only on its arguments, and nobody could tell if they were shared.
bool may_share_results(const Node& node, const Aliases& aliases) {
  // A custom operator may draw random numbers or keep state without saying so.
  if (node.outputs.empty() || node.op->has(Tag::random | Tag::effect) || node.op->custom) return false;
  const auto may_change = [&](const Value& v) { return aliases.may_change(v); };
  // Two results that are returned or written must stay two tensors.
  const auto must_stay_separate = [&](const Value& v) {
    return symbol_of(v) == kNoSymbol || aliases.has_visible_layout(v) || aliases.reaches_output(v);
  };
  return std::ranges::none_of(node.inputs, may_change) &&
         std::ranges::none_of(node.outputs, must_stay_separate);
}

}  // namespace

void merge_common_subexpressions(Graph& graph) {
  Rewriter rewriter(graph);
  std::unordered_map<std::string, Values> results_by_key;
  rewriter.run([&](Node& node) {
    if (!may_share_results(node, rewriter.aliases())) return false;
    Key key;
    key.add(node);
    if (!key.complete) return false;
    const auto [entry, is_first] = results_by_key.try_emplace(std::move(key.bytes), node.outputs);
    const Values& earlier = entry->second;
    if (is_first || earlier.size() != node.outputs.size()) return false;
    for (size_t i = 0; i < node.outputs.size(); ++i) rewriter.forward(node.outputs[i], earlier[i]);
    return true;
  });
}

}  // namespace taper::detail
