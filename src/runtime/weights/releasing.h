// A program needs each weight once. So it gives back the memory of a weight that it has packed. The weight's
// storage refills itself when something first reads it, as backends/cpu/lowering/packed_forms.h describes.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

// Takes the weights that a .taper file holds only in packed form. They have no values yet.
void adopt_tilings(const std::vector<Tiling>& tilings);

// Packs the weights of an optimized graph, and releases each one that can be rebuilt exactly from its packed
// form. No user may have been given any weight yet.
void pack_and_release(Graph& graph);

}  // namespace taper::detail
