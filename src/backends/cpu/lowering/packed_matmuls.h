// What the CPU's passes over packed matmuls share. Until pack_weights() runs, each packed matmul reads its
// weight from a pack_weight node of its own, which passes may still change.
#pragma once

#include <optional>
#include <unordered_map>

#include "backends/cpu/kernels/convolution/convolution.h"
#include "compiler/passes/fused_matmuls.h"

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

// Describes the convolution as the kernels would see it for the example's input.
cpu::Convolution example_convolution(const nodes::packed_convolution& convolution, const Tensor& result);

inline bool is_packing(const Node& node) { return calls<nodes::pack_weight, nodes::pack_words>(node); }

// Adds a pack_words node, and returns its result.
Tensor add_word_packing(Rewriter& rewriter, const TensorList& weights, DType dtype, Size groups);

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
