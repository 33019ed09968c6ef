// A value whose size is asked for has a reader, and so could not be fused away.
#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// An argument that always has the result's size along `dim`, and its own dimension for that.
std::optional<std::pair<Tensor, int64_t>> source_of(const Node& node, int64_t dim) {
  const Tensor& result = node.result();
  const auto first = [&] { return std::pair(node.inputs[0].get<Tensor>(), dim); };
  if (node.op->has(Tag::identity) || node.op == &op__to_copy::op ||
      (node.op == &op_linear::op && dim + 1 < result.dim() && result.dim() == first().first.dim()))
    return first();
  // Where the example is not 1, the export's conditions keep operands of equal size equal.
  if (!node.op->rules->map || result.size(dim) == 1) return std::nullopt;
  for (const Value& input : node.inputs) {
    const int64_t own = input.is<Tensor>() ? dim - result.dim() + input.get<Tensor>().dim() : -1;
    if (own >= 0 && input.get<Tensor>().size(own) == result.size(dim))
      return std::pair(input.get<Tensor>(), own);
  }
  return std::nullopt;
}

}  // namespace

void trace_sizes(Graph& graph) {
  constexpr int kMostSteps = 256;
  Rewriter r(graph);
  r.run([&](Node& node) {
    if (node.op != &op_sym_size_int::op || !is_constant(node.inputs[1])) return false;
    std::pair found(node.inputs[0].get<Tensor>(), node.inputs[1].as<int64_t>());
    if (found.second < 0 || found.second >= found.first.dim()) return false;
    for (int step = 0; step < kMostSteps; ++step) {
      const Node* producer = r.producer(found.first);
      const auto source = producer ? source_of(*producer, found.second) : std::nullopt;
      if (!source) break;
      found = *source;
    }
    node.inputs = {found.first, found.second};
    return false;
  });
}

}  // namespace taper::detail
