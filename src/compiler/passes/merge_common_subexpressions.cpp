#include <unordered_map>

#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"
#include "graph/key.h"

namespace taper::detail {

void merge_common_subexpressions(Graph& graph) {
  Rewriter rewriter(graph);
  const Aliases& aliases = rewriter.aliases();
  std::unordered_map<std::string, Values> seen;
  const auto changes = [&](const Value& v) { return aliases.may_change(v); };
  // Two results that the caller gets, or that are written, must stay two.
  const auto is_own = [&](const Value& v) {
    return symbol_of(v) == kNoSymbol || aliases.has_visible_layout(v) || aliases.reaches_output(v);
  };
  rewriter.run([&](Node& node) {
    // A user's operator may draw numbers or keep state without saying so.
    if (node.outputs.empty() || node.op->has(Tag::random | Tag::effect) || node.op->custom ||
        std::ranges::any_of(node.inputs, changes) || std::ranges::any_of(node.outputs, is_own))
      return false;
    Key key;
    key.add(node);
    if (!key.complete) return false;
    const auto [place, added] = seen.try_emplace(std::move(key.bytes), node.outputs);
    if (added || place->second.size() != node.outputs.size()) return false;
    for (size_t i = 0; i < node.outputs.size(); ++i) rewriter.forward(node.outputs[i], place->second[i]);
    return true;
  });
}

}  // namespace taper::detail
