// Which values of a graph are constants that were quantized.
#pragma once

#include <map>

#include "graph/graph.h"

namespace taper::detail {

// A weight is `values` times `scales`. They are int8 and have one shape, or are what dequantize_int4 takes.
struct QuantizedWeight {
  bool has_nibbles() const { return values.dtype() == DType::uint8; }
  // One scale for each index of the first dimension, if that is all that they depend on.
  Tensor row_scales() const;

  Tensor values, scales;
  Tensor view =
      {};  // For nibbles: how the graph's value shows the floats that they stand for. It has no data.
};

// Whether the node makes floats of such a constant. Folding it would undo the quantization.
bool dequantizes_weight(const Node& node);

class QuantizedWeights {
 public:
  // Takes each node in turn, and follows the views of a weight.
  void note(const Node& node);
  // Nothing for a view of nibbles that is not the whole as it lies.
  const QuantizedWeight* find(const Value& value) const;

 private:
  std::map<Symbol, QuantizedWeight> found_;
};

}  // namespace taper::detail
