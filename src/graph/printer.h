// A graph as text, for people and for tests. The text depends only on the graph's structure, not on how its
// symbols happen to be numbered:
//
//   graph(%x: float32[8?, 3], %fc.weight: float32[4, 3]):
//     %0: float32[8?, 4] = aten.linear(%x, %fc.weight)  # fc
//     %1: int(8?) = aten.sym_size.int(%0, dim=0)
//     %2: float32[8?, 2, 2] = aten.view(%0, size=[%1, 2, 2])
//     %3: float32[8?, 2, 2] = aten.mul.Tensor(%2, const float32[2] {0.5, 2.0}) [autocast=off]
//     return %3
//
// - `8?` is a size or a number that is 8 in the example, and may differ in a run.
// - An operator's leading tensors are given by position, and its other arguments by name. An argument that
//   has its default value, or is None, is left out.
// - A constant tensor shows the name of its weight, as `@fc.weight`, or else its elements if it has few.
// - `[autocast=...]` marks a node that runs under autocast, or in a block that turns autocast off.
// - The comment is the module that the node came from.
// - The blocks of control flow follow their node, indented.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace taper::detail {

struct PrintOptions {
  std::vector<std::string> input_names = {};  // By position. An input with no name gets a number.
  std::map<std::string, std::string> constant_names = {};  // By view_key().
  // Marks each value whose layout is pinned: `pinned` if it is row-major, and otherwise with the order of its
  // dimensions in memory, as in `pinned(0, 2, 3, 1)`.
  bool show_layouts = false;
};

// Each line ends in a newline. The graph need not be valid.
std::string print_graph(const Graph& graph, const PrintOptions& options = {});

// The line that print_graph() gives `node`, which is a node of `graph` or of a block inside it.
std::string print_node(const Graph& graph, const Node& node);

// Such as "float32[8?, 3]" or "int(8?)".
std::string print_type(const Value& value);

}  // namespace taper::detail
