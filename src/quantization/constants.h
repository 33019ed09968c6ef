// The values of a model's graph that depend only on weights which never change.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

class Constants {
 public:
  explicit Constants(const Exported& model);

  // Undefined if it is not one of them. It is computed on demand.
  Tensor value_of(const Tensor& t) const;
  // Of a constant: the first weight that it depends on.
  const Weight* source_of(const Tensor& t) const;
  const Node* producer(const Tensor& t) const {
    return symbol_of(t) == kNoSymbol ? nullptr : producers_[symbol_of(t)];
  }

 private:
  Values weights_;  // These go by symbol.
  std::vector<const Weight*> sources_;
  std::vector<const Node*> producers_;
};

}  // namespace taper::detail
