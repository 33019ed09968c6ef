// The mode that inserts the casts which an autocast block implies. It stands above autograd and every other
// mode, wherever it was entered, so it is a setting of the thread and has no place among them.
#pragma once

#include "core/op.h"

namespace taper::detail {

// Sets `autocast_type` while it lives.
using Autocast = Scoped<std::optional<DType>>;

// False if the operator runs the same under autocast.
bool may_autocast(const Op& op);
void call_under_autocast(const Op& op, std::span<const Value> arguments, Values& results);

}  // namespace taper::detail
