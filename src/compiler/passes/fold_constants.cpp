// Runs the nodes whose arguments are all constants, and puts their results into the graph as constants.
#include "compiler/passes/fused_matmuls.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/quantized_weights.h"

namespace taper::detail {
namespace {

// A result that is this many bytes larger than its arguments is cheaper to compute again than to keep.
constexpr int64_t kMaxFoldGrowth = int64_t{64} << 20;

int64_t total_bytes(const Values& values) {
  int64_t total = 0;
  for (const Value& value : values) for_tensors(value, [&](const Tensor& t) { total += nbytes(t); });
  return total;
}

bool can_fold(const Node& node, const Aliases& aliases) {
  if (!std::ranges::all_of(node.inputs, is_constant)) return false;
  // An assertion may as well run now, but a node that prints must do so in every run.
  const bool prints = node.op->has(Tag::effect) && node.op->has(Tag::data_dependent);
  if (prints || node.op->has(Tag::random) || node.op->custom || writes(node)) return false;
  // Later passes still change these nodes, and the back end runs them at the end.
  if (prepares_weight(node)) return false;
  if (std::ranges::any_of(node.outputs, [&](const Value& v) { return aliases.has_visible_layout(v); }))
    return false;
  return may_alias(*node.op) || total_bytes(node.outputs) <= total_bytes(node.inputs) + kMaxFoldGrowth;
}

void fold_nodes(Graph& graph, bool keep_quantized) {
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    if (!can_fold(node, rewriter.aliases()) || (keep_quantized && dequantizes_weight(node))) return false;
    Values results;
    try {
      call(*node.op, node.inputs, results);
    } catch (const Error& error) {
      rethrow_if_interrupted(error);
      return false;  // A run reports the error, together with the node's module.
    }
    return rewriter.replace(node, [&] { return results; });
  });
}

}  // namespace

void fold_constants(Graph& graph) { fold_nodes(graph, true); }

void fold_quantized_weights(Graph& graph) {
  if (std::ranges::any_of(graph.nodes, dequantizes_weight)) fold_nodes(graph, false);
}

}  // namespace taper::detail
