// Finds the changes that turn one CUDA source into HIP.
//
// The translator does not parse C++. It walks the tokens of syntax/, looks names up in names/, and lets the
// rules of rules/ add edits and warnings. project/ applies it to many files, and command/ serves `taper
// hipify`.
#pragma once

#include "base/function_ref.h"
#include "hipify/rules/editor.h"

namespace taper::detail::hipify {

// Says whether an #include names one of the project's own headers. `path` is the header's path without its
// quotes or angle brackets. The translator leaves such a line to its caller.
using IsLocalHeader = FunctionRef<bool(Span path, bool is_quoted)>;

// `ported` holds the CUDA names that the source's headers define for HIP, which are not translated.
Changes find_changes(std::string_view source, std::string_view file_name, const NameMap& names,
                     IsLocalHeader is_local, const NameSet& ported = {});

}  // namespace taper::detail::hipify
