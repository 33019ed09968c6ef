// A .taper file that is never written to a disk, for a program that goes to another process.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

// The file has no optimized graph, because its reader may have another CPU.
Bytes packed_file_in_memory(const Exported& model);

}  // namespace taper::detail
