// The rule for kernel launches, which look like `kernel<<<grid, block>>>(arguments)`.
#pragma once

#include "hipify/rules/editor.h"

namespace taper::detail::hipify {

// `i` is the first `<` of a launch. With `rewrite`, the launch becomes a call of hipLaunchKernelGGL if it
// can, and the result says whether it did. A launch that keeps its syntax only loses any spaces inside its
// brackets.
bool translate_launch(Editor& editor, size_t i, bool rewrite);

}  // namespace taper::detail::hipify
