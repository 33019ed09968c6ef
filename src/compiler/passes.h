// The optimizer: a short run of passes, each in its own file. They rewrite a copy of the loaded graph
// in which the weights that never change stand as constants. Blocks of control flow and nodes under
// autocast are left as they are.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

void optimize(Graph& graph);

// Replaces operators that are only another spelling of others with their refs.
void inline_thin_operators(Graph& graph);
// Turns an in-place operator into its plain form where nothing else can see the write.
void remove_mutation(Graph& graph);
// Computes whatever depends on constants alone.
void fold_constants(Graph& graph);
// Frees every value whose layout no one can see, and drops the copies that only set a layout.
void choose_layouts(Graph& graph);
// Packs constant weights, and moves a batch norm, a residual sum and an activation into their product.
void fuse_and_pack(Graph& graph);
void remove_dead_code(Graph& graph);

// Rebuilds the list of nodes. `visit` appends what is to stand for each node, and may name a
// replacement for one of its results in the table.
void rewrite(Graph& graph, FunctionRef<void(Node&, std::vector<Node>& nodes, Values& replacements)> visit);

}  // namespace taper::detail
