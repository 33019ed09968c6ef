// The graph of a model whose modules are not all in one mode, such as one that trains with frozen batch
// norms.
#pragma once

#include "runtime/modules/call_graph.h"

namespace taper::detail {

// The modes of a model's modules.
struct Modes {
  auto operator<=>(const Modes&) const = default;
  bool of(const std::string& module) const { return training != in_other_mode.contains(module); }

  bool training;
  std::set<std::string> in_other_mode = {};
};

// Returns one graph in which each module's own nodes are those of its mode. It throws if the graphs of the
// two modes differ too much for that.
std::unique_ptr<CallGraph> graph_in_modes(const Exported& model, const Modes& modes);

}  // namespace taper::detail
