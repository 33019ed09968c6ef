// The rule for inline assembly. NVIDIA's assembly language, PTX, cannot be translated.
#pragma once

#include "hipify/rules/editor.h"

namespace taper::detail::hipify {

// `keyword` is an `asm` token. This adds a warning if the statement seems to be PTX, and not the host's
// assembly.
void warn_about_ptx(Editor& editor, size_t keyword);

}  // namespace taper::detail::hipify
