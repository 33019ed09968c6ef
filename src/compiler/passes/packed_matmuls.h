// What the passes over packed products share. Until pack_weights runs, each product's weight is the
// result of a pack_weight node of its own.
#pragma once

#include "compiler/rewriter.h"
#include "op_args.h"

namespace taper::detail {

inline bool is_packed_product(const Node* node) {
  return node && (node->op == &op_packed_linear::op || node->op == &op_packed_convolution::op);
}
inline bool has_epilogue(const Node& product) { return !product.input("code").get<Floats>().empty(); }

// One value for each channel of a product's result, or a single one.
inline bool is_per_channel(const Tensor& t, const Node& product) {
  const int64_t from_end = product.op == &op_packed_linear::op ? 1 : product.result().dim() - 1;
  const int64_t channels = product.result().size(-from_end);
  return t.numel() == 1 || (t.numel() == channels && t.dim() >= from_end && t.size(-from_end) == channels);
}

inline bool is_packing(const Node& node) {
  return node.op == &op_pack_weight::op || node.op == &op_pack_words::op;
}

// Adds the node that packs a weight, and returns its result.
inline Tensor add_packing(Rewriter& rewriter, Values arguments, const Op& op = op_pack_weight::op) {
  Node node{&op, std::move(arguments)};
  call_meta(*node.op, node.inputs, node.outputs);
  Tensor packed = rewriter.graph().add_tensor(node.result(), 0);
  node.outputs = {packed};
  rewriter.add(std::move(node));
  return packed;
}

// The arguments of each pack_weight node, by the symbol of its result.
inline std::vector<Values> find_packings(const Graph& graph) {
  std::vector<Values> packings(graph.symbol_count());
  for (const Node& node : graph.nodes) {
    if (node.op == &op_pack_weight::op) packings[symbol_of(node.result())] = node.inputs;
  }
  return packings;
}

}  // namespace taper::detail
