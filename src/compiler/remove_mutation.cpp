#include "compiler/passes.h"
#include "graph/aliases.h"

namespace taper::detail {
namespace {

// An in-place operator keeps the type of `self`, which its plain form may promote.
bool keeps_type(const Node& node) {
  Values results;
  try {
    call_meta(*node.op->functional, examples_of(node.inputs), results);
  } catch (const Error&) {
    return false;
  }
  return results[0].get<Tensor>().dtype() == node.inputs[0].get<Tensor>().dtype();
}

}  // namespace

void remove_mutation(Graph& graph) {
  const Aliases aliases(graph);
  const auto count = std::ssize(graph.nodes);
  std::vector<int64_t> last_use(graph.symbol_count(), -1);
  for (int64_t i = 0; i < count; ++i)
    for_symbols(graph.nodes[i].inputs, [&](Symbol symbol) { last_use[symbol] = i; });
  for_symbols(graph.outputs, [&](Symbol symbol) { last_use[symbol] = count; });

  std::vector<int64_t> read_until(graph.symbol_count(), -1);  // By group, over the values defined so far.
  for (int64_t i = 0; i < count; ++i) {
    Node& node = graph.nodes[i];
    if (node.op && !node.autocast && node.op->is_derived() && node.op->parameters[0].written &&
        node.outputs.size() == 1) {
      const Value& self = node.inputs[0];
      const Symbol symbol = symbol_of(self);
      if (symbol != kNoSymbol && !aliases.reaches_input(self) && !aliases.has_strides_read(self) &&
          is_dense(self.get<Tensor>()) && read_until[aliases.group(symbol)] <= i && keeps_type(node)) {
        node.op = node.op->functional;
        for_symbols(node.outputs, [&](Symbol result) { graph.pinned[result] = true; });
      }
    }
    for_symbols(node.outputs, [&](Symbol symbol) {
      int64_t& until = read_until[aliases.group(symbol)];
      until = std::max(until, last_use[symbol]);
    });
  }
}

}  // namespace taper::detail
