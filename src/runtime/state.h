// Finding a model's state, which is the memory that the model writes as it runs.
#pragma once

#include <set>
#include <vector>

#include "graph/exported.h"

namespace taper::detail {

using Storages = std::set<const Storage*>;

// Which of a model's weights and inputs are written. Any storage of a weight that a graph writes is state,
// whatever the signature calls that weight.
struct StateLayout {
  explicit StateLayout(const Exported& model);

  Storages in_exported_mode;
  Storages in_any_mode;                // It adds what only training writes, such as running statistics.
  std::vector<bool> is_input_written;  // It has an entry for each input of the signature.
};

// Returns the storages of the weights that this graph of the model writes.
Storages find_state(const Exported& model, const Graph& graph);

}  // namespace taper::detail
