// The mode that inserts the casts which an autocast block implies.
#pragma once

#include "core/op.h"

namespace taper::detail {

class Autocast : public Mode {
 public:
  explicit Autocast(DType low) : Mode(Place::above_autograd), low_(low) {}

 private:
  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;

  DType low_;
};

}  // namespace taper::detail
