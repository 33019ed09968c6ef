// What an archive shows of the model's two modes and of its gradients, and what the export lost of them.
#pragma once

#include "formats/json.h"
#include "graph/exported.h"

namespace taper::detail {

// The signs that the nodes' metadata and the modules' names give.
struct ModeEvidence {
  // `function` is the Python function that made the node, and `traceback` where that was called.
  void note_node(const Node& node, std::string_view function, std::string_view traceback);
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

// Whether dropout, batch norm or stochastic depth are at work in it.
bool shows_training(const Graph& graph);

// The start of the warning that goes with that.
inline constexpr std::string_view kExportedInTraining = "the model was exported in training mode";

}  // namespace taper::detail
