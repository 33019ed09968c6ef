// Writing a program as .pt2, .taper or ONNX.
#pragma once

#include "runtime/session.h"

namespace taper::detail {

// Whether the extension is one that save_session() knows.
bool is_program_file_name(const std::string& path);

// Returns the session's model with its present weights and mode. The weights show the session's own memory,
// as external storages, or are copies on the CPU if the session is on another device.
// Modules that the user has put into the program are traced into the graphs.
Exported snapshot_of(const ProgramSession& session);
// Does the same, but leaves out all changes to the tree of modules.
Exported snapshot_of_model(const ProgramSession& session);

// Writes the snapshot in the format that the extension names.
void save_session(const ProgramSession& session, const std::string& path);

}  // namespace taper::detail
