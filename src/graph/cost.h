// Estimates, from shapes alone, what one run of a graph costs at the example's sizes.
#pragma once

#include <map>
#include <string_view>

#include "graph/graph.h"

namespace taper::detail {

struct Cost {
  // The FLOPs of matmuls, convolutions and attention. Each block of control flow is counted once.
  double flops = 0;
  // The most memory that intermediate values hold at one time.
  int64_t peak_bytes = 0;
};

Cost estimate_cost(const Graph& graph);

// While it lives, it counts the FLOPs of the operators that this thread calls.
class FlopCounter : public Mode {
 public:
  FlopCounter() : Mode(ModeOrder::observer) {}

  double total = 0;
  // The FLOPs inside a ref are booked under the operator that the user called.
  std::map<std::string_view, double> by_operator;

 private:
  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;

  const Op* outermost_ = nullptr;  // The operator that the user called, while its ref runs.
};

}  // namespace taper::detail
