// Computing a graph's sizes anew from other tensors.
//
// An export reads each dynamic size once, from the first tensor that has it, and shares the number among all
// modules. A call that is taken out of its graph must find its sizes in the tensors that it still has.
#pragma once

#include "runtime/modules/call_graph.h"
#include "runtime/modules/retrace.h"

namespace taper::detail {

class NumberFinder {
 public:
  explicit NumberFinder(const CallGraph& source) : source_(source) {}

  // Appends nodes that define `number` from the sizes of `tensors` and from the numbers in `known`, to which
  // it adds those that it defines. It returns false, and changes nothing, if there is no way.
  bool derive(const Value& number, const Values& tensors, std::set<Symbol>& known, std::vector<Node>& nodes);

 private:
  bool is_size_of(const Scalar& number, const Tensor& tensor, int64_t dim);
  void run_probes();

  const CallGraph& source_;
  // The graph's values when one of the inputs' dynamic sizes is not the example's. They tell apart the sizes
  // that are equal only in the example.
  std::optional<std::vector<Retracer>> probes_;
  bool has_all_probes_ = false;
};

}  // namespace taper::detail
