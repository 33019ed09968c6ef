// What an archive shows of the model's two modes and of its gradients, and what the export lost of them.
#pragma once

#include "formats/containers/json.h"
#include "graph/exported.h"

namespace taper::detail {

// The Python function that made a node, where that was called, and the modules whose calls were under way.
struct NodeOrigin {
  std::string_view function, traceback, modules;
};

// The signs that the nodes' metadata and the modules' names give.
struct ModeEvidence {
  void note_node(const Node& node, const NodeOrigin& origin);
  void note_program(const Json& root);

  bool is_decomposed = false, has_metadata = false;
  bool has_attention = false, has_stochastic_depth = false;
  bool may_have_dropout = false;  // Which run_decompositions() would have removed.
  // Values through which eager's gradient does not pass as it does in the graph, and why.
  std::vector<Symbol> with_lost_gradient = {};
  std::string_view cause = {};
};

// Sets is_training, training_refusal and lost_gradients for an archive of torch.export.save's.
void infer_modes(const ModeEvidence& evidence, Exported& out);

// Leaves the model with a warning if it starts with dropout or batch norm at work, and with none if not.
void warn_of_training(Exported& model, bool starts_training);

}  // namespace taper::detail
