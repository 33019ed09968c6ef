// Many float32 checkpoints were trained or stored in 16 bits, and their weights still fit in 16 bits exactly.
// A step of few tokens waits for memory, so it runs faster on such a copy. The arithmetic stays in float32.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace taper::text {

// With more rows, a matmul waits for arithmetic, and the float32 weights have the faster kernel.
inline constexpr int64_t kMaxRowsForHalfWeights = 4;

// Returns the graph with a float16 or bfloat16 copy of each linear layer's weight that loses nothing by it.
// It returns nothing if there is no such weight.
std::optional<detail::Graph> with_half_weights(detail::Graph graph);

}  // namespace taper::text
