// What one run of a graph costs at its examples' sizes, from shapes alone.
#pragma once

#include <map>

#include "graph/graph.h"

namespace taper::detail {

struct Cost {
  // Of matrix products, convolutions and attention. A block of control flow counts once.
  double flops = 0;
  // The most that intermediate values hold at one time.
  int64_t peak_bytes = 0;
};

Cost estimate_cost(const Graph& graph);

// Counts the operators that this thread calls while it lives, under the names by which they were called.
class FlopCounter : public Mode {
 public:
  FlopCounter() : Mode(ModeOrder::observer) {}

  double total = 0;
  std::map<std::string_view, double> by_operator;

 private:
  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;

  const Op* outermost_ = nullptr;
};

}  // namespace taper::detail
