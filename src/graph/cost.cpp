#include "graph/cost.h"

#include <taper/flops.h>

#include "graph/aliases.h"

namespace taper::detail {
namespace {

// Calls each node on its examples, which have no data. Only products count, and all of them read a tensor.
void call_on_examples(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    for (const Graph& block : node.blocks) call_on_examples(block);
    if (!node.op || std::ranges::none_of(node.inputs,
                                         [](const Value& v) { return v.is<Tensor>() || v.is<TensorList>(); }))
      continue;
    Values results;
    try {
      call(*node.op, examples_of(node.inputs), results);
    } catch (const Error& error) {  // Its size depends on data.
      rethrow_if_interrupted(error);
    }
  }
}

int64_t peak_bytes(const Graph& graph) {
  const Aliases aliases(graph);
  std::vector<size_t> last_use(graph.symbol_count());
  for (size_t i = 0; i < graph.nodes.size(); ++i)
    for_symbols(graph.nodes[i].inputs, [&](Symbol s) { last_use[aliases.group(s)] = i; });
  for_symbols(graph.outputs, [&](Symbol s) { last_use[aliases.group(s)] = graph.nodes.size(); });
  std::vector<int64_t> freed(graph.nodes.size() + 1);
  int64_t alive = 0;
  int64_t peak = 0;
  for (size_t i = 0; i < graph.nodes.size(); alive -= freed[i++]) {
    for (const Value& output : graph.nodes[i].outputs) {
      for_tensors(output, [&](const Tensor& t) {
        if (aliases.group(symbol_of(t)) != symbol_of(t)) return;
        alive += nbytes(t);
        freed[std::max(i, last_use[symbol_of(t)])] += nbytes(t);
      });
    }
    peak = std::max(peak, alive);
  }
  return peak;
}

}  // namespace

void FlopCounter::handle(const Op& op, std::span<const Value> arguments, Values& results) {
  const Scoped naming(outermost_, outermost_ ? outermost_ : &op);
  const bool counts_its_ref = op.rules->flops && !op.rules->has_kernel;
  if (!counts_its_ref && !has_kernel_for(op, arguments)) return decompose(op, arguments, results);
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
  const detail::Eagerly eagerly;
  detail::FlopCounter counter;  // NOLINT(misc-const-correctness): the calls change it.
  work();
  return counter.total;
}
