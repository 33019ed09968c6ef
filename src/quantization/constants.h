// Finds the values of a model's graph that depend only on weights that never change, such as a transposed
// weight.
#pragma once

#include <vector>

#include "graph/exported.h"

namespace taper::detail {

// It refers to the model, which must outlive it and must not change.
class ConstantValues {
 public:
  explicit ConstantValues(const Exported& model);

  // Computes a constant value. The result is undefined if `t` is not one.
  Tensor value_of(const Tensor& t) const;
  // Returns the first weight that a constant value depends on, or null if `t` is not one.
  const Weight* source_of(const Tensor& t) const;
  // Returns the node that makes `t`, whether it is constant or not. A graph's input has none.
  const Node* producer(const Tensor& t) const;

 private:
  // These three are indexed by symbol.
  Values weights_;
  std::vector<const Weight*> sources_;
  std::vector<const Node*> producers_;
};

}  // namespace taper::detail
