// What the passes over packed matmuls share. "Matmul" here means a linear layer or a convolution. Until
// pack_weights() runs, each one reads its weight from a pack_weight node of its own, which passes may still
// change.
#pragma once

#include <optional>
#include <unordered_map>

#include "compiler/rewriter.h"
#include "graph/node_builder.h"

namespace taper::detail {

// The arguments of a packed_linear or a packed_convolution.
struct PackedMatmul {
  bool is_linear() const { return !conv; }

  Tensor input;
  Tensor packed;
  Shape weight_shape;
  Tensor bias = {};
  // The epilogue's first input is the matmul's result with its bias. Its other inputs are the operands.
  TensorList operands = {};
  FusedProgram epilogue = {};
  std::optional<ConvParams> conv = {};
};

inline bool is_packed_matmul(const Node* node) {
  return calls<nodes::packed_linear, nodes::packed_convolution>(node);
}
std::optional<PackedMatmul> match_packed_matmul(const Node* node);
// Makes the node a packed_linear or a packed_convolution, as set_call() does for one operator.
void set_packed_matmul(Node& node, const PackedMatmul& matmul);

// Whether `t`, broadcast to the result of a packed matmul, has one value for each channel or one for all.
bool is_per_channel(const Tensor& t, const Node& matmul);

// Returns the settings of a convolution that is not transposed, if they are all constants.
std::optional<ConvParams> conv_params_of(const nodes::convolution& convolution);
// Returns one of those lists with an entry for each spatial dimension of `result`.
Shape for_each_spatial_dim(const Shape& list, const Tensor& result);

inline bool is_packing(const Node& node) { return calls<nodes::pack_weight, nodes::pack_words>(node); }

// Adds a node that prepares a weight, and returns its result, whose shape is static.
Tensor add_packing(Rewriter& rewriter, Node packing);

// The arguments of a graph's pack_weight nodes, as they were before a pass began.
class Packings {
 public:
  explicit Packings(const Graph& graph);

  // Returns null if no pack_weight node makes `packed`.
  const nodes::pack_weight* find(const Tensor& packed) const;

 private:
  std::unordered_map<Symbol, nodes::pack_weight> by_result_;
};

}  // namespace taper::detail
