// Tracks which values of a graph are dequantized constants, so that a matmul can take the integers instead.
#pragma once

#include <map>
#include <optional>

#include "graph/graph.h"

namespace taper::detail {

// An int8 weight is `values * scales`, and the two have one shape. For a 4-bit weight they are the arguments
// of dequantize_int4, with two values in each byte.
struct QuantizedWeight {
  bool is_int4() const { return values.dtype() == DType::uint8; }
  // Returns an int8 weight's scale for each index of the first dimension. It is undefined if the scales also
  // vary along another dimension.
  Tensor row_scales() const;

  Tensor values;
  Tensor scales;
  // A view cannot be taken of packed 4-bit values. So it is taken of this meta tensor of the dequantized
  // floats.
  Tensor int4_view = {};
  bool is_uneven = false;
};

// Whether the node dequantizes a constant weight whose zero point is 0. Folding such a node would undo the
// quantization.
bool dequantizes_weight(const Node& node);

class QuantizedWeights {
 public:
  // Call it on the nodes in their order. It notes dequantized weights, and follows the views of them.
  void learn(const Node& node);
  // Returns nothing if `t` is not a quantized weight, or if it is a view of a 4-bit one that is not a run of
  // whole rows.
  std::optional<QuantizedWeight> find(const Tensor& t) const;
  // Does the same for the transpose of the matrix `t`.
  std::optional<QuantizedWeight> find_transpose(const Tensor& t) const;

 private:
  std::map<Symbol, QuantizedWeight> weights_;
};

}  // namespace taper::detail
