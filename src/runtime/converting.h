// Converting a program to another floating-point dtype.
#pragma once

#include "runtime/session.h"

namespace taper::detail {

// Converts the floating-point weights and inputs in place, and the graphs with them. The parameters keep
// their identity. The session must have no clones, which would share the weights.
void convert_session(ProgramSession& session, DType dtype);

}  // namespace taper::detail
