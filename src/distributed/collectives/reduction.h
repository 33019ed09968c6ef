// The arithmetic of reductions, for every dtype.
#pragma once

#include "distributed/transport.h"

namespace taper::distributed {
std::string to_string(ReduceOp op);
}

namespace taper::detail::cluster {

// Raises an Error if the dtype does not support the operation. An average gives the reduction of a sum.
Reduction reduction_for(DType dtype, ReduceOp op);

}  // namespace taper::detail::cluster
