// Autocast, which casts an operator's arguments to the precision that the operator's tags ask for. It is a
// setting of the thread and not a Mode, so that it sees each call before autograd and all modes, wherever the
// autocast block was entered.
#pragma once

#include "core/dispatch/op.h"

namespace taper::detail {

// False if autocast changes nothing about how the operator runs.
bool may_autocast(const Op& op);
void call_under_autocast(const Op& op, std::span<const Value> arguments, Values& results);

}  // namespace taper::detail
