// The arithmetic of reductions, for every dtype.
#pragma once

#include "distributed/backend.h"

namespace taper::distributed {
std::string to_string(ReduceOp op);
}

namespace taper::detail::cluster {

// That of an average is the sum. It refuses an operation that the dtype does not have.
Reduction reduction_for(DType dtype, ReduceOp op);

}  // namespace taper::detail::cluster
