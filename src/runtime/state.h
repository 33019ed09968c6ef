// What a model writes as it runs.
#pragma once

#include <array>

#include "graph/exported.h"

namespace taper::detail {

using Storages = std::set<const Storage*>;

// State is any storage of the model's weights that a graph writes, whatever the signature calls it.
struct State {
  explicit State(const Exported& model);

  Storages exported;  // What the graph writes in the mode that it was exported in.
  Storages all;       // That, and what training adds, such as running statistics.
  // By input of the signature.
  std::vector<bool> is_input_written;
};

// The storages of the weights that this graph of the model writes.
Storages find_state(const Exported& model, const Graph& graph);

}  // namespace taper::detail
