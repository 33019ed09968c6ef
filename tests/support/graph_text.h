// Reads a graph from the text that print_graph() writes (see src/graph/printer.h), so that tests can spell
// graphs out. It takes some shortcuts that the printer never writes:
//
// - A result needs no type. `%y = aten.relu(%x)` gets its type from the operator's shape function.
// - Values may have any names, and any argument may be given by position.
// - A constant that lists no elements is filled with arbitrary numbers, which are the same in every run.
//   Constants with the same `@name` are one tensor.
#pragma once

#include <string_view>

#include "graph/printer.h"

namespace taper::detail {

struct ParsedGraph {
  Graph graph;
  // With these, print_graph() uses the names that the text gave to inputs and constants.
  PrintOptions names;
};

// Throws an Error for text that is not well formed. It does not verify the graph.
ParsedGraph parse_graph(std::string_view text);

// A tensor like `example` with arbitrary elements, which depend only on `seed`. Floats lie between -1 and 1,
// and integers are 0 or 1, so that they can serve as indices.
Tensor arbitrary_tensor(const Tensor& example, uint64_t seed);

}  // namespace taper::detail
