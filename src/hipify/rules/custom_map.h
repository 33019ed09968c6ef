// Applies the user's custom map. This runs before all other rules, and reserves what it matches against them.
#pragma once

#include "hipify/rules/editor.h"

namespace taper::detail::hipify {

// A key may begin at any token, and at any word of a header's path. If the options translate comments or
// strings, a key may also begin at any word of those.
void apply_custom_map(Editor& editor, const NameMap& names);

}  // namespace taper::detail::hipify
