#include "compiler/passes/packed_matmuls.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/quantized_weights.h"

namespace taper::detail {
namespace {

// A result this much larger than its operands is cheaper to compute again than to keep.
constexpr int64_t kMaxGrowth = int64_t{64} << 20;

int64_t bytes_of(const Values& values) {
  int64_t total = 0;
  for (const Value& value : values) for_tensors(value, [&](const Tensor& t) { total += nbytes(t); });
  return total;
}

void fold(Graph& graph, bool keep_quantized) {
  Rewriter rewriter(graph);
  const auto is_visible = [&](const Value& v) { return rewriter.aliases().has_visible_layout(v); };
  rewriter.run([&](Node& node) {
    // A check may as well run now, but what prints must do so in every run.
    const bool prints = node.op->has(Tag::effect) && node.op->has(Tag::data_dependent);
    if (!std::ranges::all_of(node.inputs, is_constant) || prints || node.op->has(Tag::random) ||
        writes(node) || is_packing(node) || (keep_quantized && dequantizes_weight(node)) || node.op->custom ||
        std::ranges::any_of(node.outputs, is_visible) ||
        (!may_alias(*node.op) && bytes_of(node.outputs) > bytes_of(node.inputs) + kMaxGrowth))
      return false;
    Values results;
    try {
      call(*node.op, node.inputs, results);
    } catch (const Error& error) {
      rethrow_if_interrupted(error);
      return false;  // A run reports it, with the node's place in the model.
    }
    return rewriter.replace(node, [&] { return results; });
  });
}

}  // namespace

void fold_constants(Graph& graph) { fold(graph, true); }

void fold_quantized_weights(Graph& graph) {
  if (std::ranges::any_of(graph.nodes, dequantizes_weight)) fold(graph, false);
}

}  // namespace taper::detail
