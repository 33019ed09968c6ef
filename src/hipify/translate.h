// Finds the changes that make one CUDA source HIP.
#pragma once

#include "base/function_ref.h"
#include "hipify/editor.h"

namespace taper::detail::hipify {

// Is given what an #include names, without its quotes or brackets. If it says that the header is the
// project's own, the line is left to the caller.
using IsLocal = FunctionRef<bool(Span path, bool quoted)>;

// `ported` are the names that the source's headers define for HIP.
Changes find_changes(std::string_view source, std::string_view file_name, const Vocabulary& vocabulary,
                     IsLocal is_local, const Names& ported = {});

}  // namespace taper::detail::hipify
