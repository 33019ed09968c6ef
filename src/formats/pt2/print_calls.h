// The nodes for a model's call of PyTorch's `print` operator.
#pragma once

#include "core/dispatch/bind.h"
#include "graph/graph.h"

namespace taper::detail {

// Returns the nodes that print one line. `pattern` is as for Python's str.format, and a positional argument
// has no name.
std::vector<Node> print_nodes(std::string_view pattern, std::span<const Argument> arguments);
// Returns a node that prints `text`, and then `value` in the format `spec`, such as ":.3f".
Node print_node(std::string_view text, const Value& value = {}, std::string_view spec = "");

}  // namespace taper::detail
