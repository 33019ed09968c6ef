// Inferring what an archive of torch.export.save does not record: whether the model was exported in training
// mode, and whether its training and its gradients would still be those of the original module.
#pragma once

#include "formats/containers/json.h"
#include "graph/exported.h"

namespace taper::detail {

// The metadata of a node.
struct NodeOrigin {
  std::string_view function;   // The Python function that made the node.
  std::string_view traceback;  // Where that function was called.
  std::string_view modules;    // The modules whose calls were under way.
};

// The signs of a model's mode that are gathered from its nodes' metadata and its modules' names.
struct ModeEvidence {
  void note_node(const Node& node, const NodeOrigin& origin);
  void note_program(const Json& root);

  bool is_decomposed = false;  // The program went through run_decompositions().
  bool has_metadata = false;
  bool has_attention = false;
  bool has_stochastic_depth = false;
  bool may_have_dropout = false;  // run_decompositions() removes dropout from a graph of eval mode.
  // The values whose gradient in the eager model differs from the graph's, and the reason.
  std::vector<Symbol> with_lost_gradient = {};
  std::string_view cause = {};
};

// Sets the model's is_training, training_refusal and lost_gradients.
void infer_modes(const ModeEvidence& evidence, Exported& out);

// Adds a warning if the model starts with dropout or batch norm in training mode, and removes it otherwise.
void warn_of_training(Exported& model, bool starts_training);

}  // namespace taper::detail
