#include "graph/cost.h"

#include <taper/flops.h>

#include <algorithm>
#include <vector>

#include "graph/aliases.h"

namespace taper::detail {
namespace {

// Calls each node on meta tensors, so that a FlopCounter sees the calls. A node with no tensor argument is
// left out: it has no FLOPs to count, and it would allocate its result.
void call_on_examples(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    for (const Graph& block : node.blocks) call_on_examples(block);
    const auto has_tensors = [](const Value& v) { return v.is<Tensor>() || v.is<TensorList>(); };
    if (!node.op || std::ranges::none_of(node.inputs, has_tensors)) continue;
    Values results;
    try {
      call(*node.op, examples_of(node.inputs), results);
    } catch (const Error& error) {  // The result's size depends on data.
      rethrow_if_interrupted(error);
    }
  }
}

// A storage is alive from the node that makes it until the last use of any view of it.
int64_t peak_bytes(const Graph& graph) {
  const Aliases aliases(graph);
  std::vector<size_t> last_use(graph.symbol_count());  // By group of aliases.
  for (size_t i = 0; i < graph.nodes.size(); ++i)
    for_symbols(graph.nodes[i].inputs, [&](Symbol s) { last_use[aliases.group(s)] = i; });
  for_symbols(graph.outputs, [&](Symbol s) { last_use[aliases.group(s)] = graph.nodes.size(); });
  std::vector<int64_t> freed_after(graph.nodes.size() + 1);
  int64_t alive = 0;
  int64_t peak = 0;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const Value& output : graph.nodes[i].outputs) {
      for_tensors(output, [&](const Tensor& t) {
        const bool is_view = aliases.group(symbol_of(t)) != symbol_of(t);
        if (is_view) return;
        alive += nbytes(t);
        freed_after[std::max(i, last_use[symbol_of(t)])] += nbytes(t);
      });
    }
    peak = std::max(peak, alive);
    alive -= freed_after[i];
  }
  return peak;
}

}  // namespace

void FlopCounter::handle(const Op& op, std::span<const Value> arguments, Values& results) {
  const Scoped outermost(outermost_, outermost_ ? outermost_ : &op);
  // An operator with a FLOP formula but no kernel is counted by the formula, and not by the calls in its ref.
  const bool has_formula_for_ref = op.rules->flops && !op.rules->has_kernel;
  if (!has_formula_for_ref && !has_kernel_for(op, arguments)) return decompose(op, arguments, results);
  call(op, arguments, results);
  if (!op.rules->flops) return;
  op.unbox(arguments.data(), [&](const AnyArgs& args) {
    const auto flops = static_cast<double>(op.rules->flops(args));
    total += flops;
    by_operator[outermost_->name] += flops;
  });
}

Cost estimate_cost(const Graph& graph) {
  FlopCounter counter;
  call_on_examples(graph);
  return {counter.total, peak_bytes(graph)};
}

}  // namespace taper::detail

double taper::count_flops(const std::function<void()>& work) {
  const detail::EagerScope eagerly;
  detail::FlopCounter counter;  // NOLINT(misc-const-correctness): the calls change it.
  work();
  return counter.total;
}
