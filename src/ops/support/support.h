// Everything that an operator's block may use: the other operators, and the helpers of this folder.
#pragma once

#include <taper/ops.h>

#include <cmath>
#include <limits>
#include <optional>

#include "core/dispatch/op.h"
#include "core/promotion.h"
#include "ops/support/checks.h"
#include "ops/support/kernel_helpers.h"
#include "ops/support/ref_helpers.h"

namespace taper::detail {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Python's None, for an optional argument.
inline constexpr std::nullopt_t kNone = std::nullopt;
inline constexpr MemoryFormat kContiguous = MemoryFormat::contiguous_format;

}  // namespace taper::detail
