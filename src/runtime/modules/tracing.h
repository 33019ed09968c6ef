// Recording a call of a front end's module as a graph, so that a program which holds the module can be saved.
//
// The module's code sees plain sizes, and so writes them into its calls as constants. To keep a dynamic size
// dynamic, the call is traced again with other sizes, and each constant that changes becomes a formula.
#pragma once

#include "runtime/modules/front.h"

namespace taper::detail {

struct TracedCall {
  // Its inputs are the arguments. It holds weights, and any other tensors with data, as constants.
  Graph graph;
  // The calls inside the traced one, which the nodes' `call` indexes. -1 stands for the traced call itself.
  std::vector<ModuleCall> calls;
};

// `arguments` are values of a graph that runs on `device`, and `path` is the module's.
TracedCall trace_call(const Front& front, const FrontModule& module, const std::string& path,
                      const TensorList& arguments, Device device);

// Whether this thread is inside trace_call(). Tensors then have no data.
bool is_tracing();

}  // namespace taper::detail
