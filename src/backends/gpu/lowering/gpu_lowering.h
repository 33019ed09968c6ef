// The passes that adapt an optimized graph to a GPU.
#pragma once

#include "compiler/lowering.h"

namespace taper::detail::gpu {

const GraphLowering& gpu_lowering();

}  // namespace taper::detail::gpu
