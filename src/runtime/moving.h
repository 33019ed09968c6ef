// Moving a program to another device.
#pragma once

#include "runtime/session.h"

namespace taper::detail {

// Moves the weights and the state in place. The session must have no clones, which would share the weights.
void move_session(ProgramSession& session, Device device);

}  // namespace taper::detail
