// The form that linear layers and convolutions have while the shared passes work on them. "Matmul" here means
// either.
//
// A fused matmul is a fused_linear or a fused_convolution, which has a bias and an epilogue. It reads its
// weight from an assemble_weight node of its own, which lists the weights to join and the scales to apply.
// Passes edit that list and never copy a weight. The form belongs to no device: a back end's lowering decides
// how the weight is finally stored, and which kernel reads it.
#pragma once

#include <optional>
#include <unordered_map>

#include "compiler/rewriter.h"
#include "graph/node_builder.h"

namespace taper::detail {

// The arguments of a fused_linear or a fused_convolution.
struct FusedMatmul {
  Tensor input;
  Tensor weight;
  Tensor bias = {};
  // The epilogue's first input is the matmul's result with its bias. Its other inputs are the operands.
  TensorList operands = {};
  FusedProgram epilogue = {};
  std::optional<ConvParams> conv = {};  // Empty for a linear layer.
};

inline bool is_fused_matmul(const Node* node) {
  return calls<nodes::fused_linear, nodes::fused_convolution>(node);
}
std::optional<FusedMatmul> match_fused_matmul(const Node* node);
// Makes the node a fused_linear or a fused_convolution, as set_call() does for one operator.
void set_fused_matmul(Node& node, const FusedMatmul& matmul);

// Whether `t`, broadcast to the result of a fused matmul, has one value for each channel or one for all.
bool is_per_channel(const Tensor& t, const Node& matmul);

// Returns the settings of a convolution that is not transposed, if they are all constants.
std::optional<ConvParams> conv_params_of(const nodes::convolution& convolution);
// Returns one of those lists with an entry for each spatial dimension of `result`.
Shape for_each_spatial_dim(const Shape& list, const Tensor& result);

// Whether the node only puts a weight into another form. Such a node is left for the back end to run.
inline bool prepares_weight(const Node& node) {
  return calls<nodes::assemble_weight, nodes::pack_weight, nodes::pack_words>(node);
}
// Adds a node that prepares a weight, and returns its result, whose shape is static.
Tensor add_weight_node(Rewriter& rewriter, Node node);

// The arguments of a graph's assemble_weight nodes, as they were before a pass began.
class WeightAssemblies {
 public:
  explicit WeightAssemblies(const Graph& graph);

  // Returns null if no assemble_weight node makes `weight`.
  const nodes::assemble_weight* find(const Tensor& weight) const;

 private:
  std::unordered_map<Symbol, nodes::assemble_weight> by_result_;
};

}  // namespace taper::detail
