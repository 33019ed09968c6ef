// What a .taper file keeps of the optimizer's work.
#pragma once

#include "formats/packed_file.h"

namespace taper::detail {

// Equal where an optimized graph means the same, and its weights are packed as the kernels want them.
std::string optimizer_fingerprint();

// `graph` is optimized, and its weights are not yet packed. It packs those that need not then be stored
// twice, and leaves the others to be packed at load.
OptimizedForFile pack_for_file(Graph graph, const Exported& model, const std::set<const Storage*>& state);

}  // namespace taper::detail
