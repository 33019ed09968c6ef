// Checks the rules that every graph must keep, so that a wrong rewrite is found at the pass that made it, and
// not by its results.
//
// - Each value is defined once, before it is used, with a symbol of its own graph.
// - Each use of a value has the dtype and the shape of its definition.
// - An operator's arguments and results have the types that its schema gives.
// - An operator's results have the dtypes and the shapes that its shape function gives.
// - Control flow has the right blocks, and each block takes and returns the right number of values.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "graph/graph.h"

namespace taper::detail {

// Says which rule the graph breaks first, and at which node. Returns nothing if the graph is valid.
std::optional<std::string> find_fault(const Graph& graph);

// A bug in a pass. It is not an Error, because the compiler catches an Error to fall back on the interpreter.
struct InvalidGraph : std::logic_error {
  using std::logic_error::logic_error;
};

// Throws InvalidGraph, with the name of the pass, if the graph has a fault.
void verify_after_pass(std::string_view pass, const Graph& graph);

}  // namespace taper::detail
