// The nodes for a model's call of PyTorch's `print` operator.
#pragma once

#include "core/dispatch/bind.h"
#include "graph/graph.h"

namespace taper::detail {

// `pattern` is for Python's str.format. Positional arguments have no name.
std::vector<Node> print_nodes(std::string_view pattern, std::span<const Argument> arguments);
Node print_node(std::string_view text, const Value& value = {}, std::string_view spec = "");

}  // namespace taper::detail
