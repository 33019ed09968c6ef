// What taper.export adds to an archive, among its extra files: a manifest, and the graph of training mode.
//
// The manifest is JSON:
//   version    1, or 2 in an archive whose graphs Taper wrote
//   defaults   For each input that may be omitted: {"like": another input, "value": an integer}.
//   eval       For the archive's own graph: "guards", a list in the form of the archive's, and
//              "lost_gradients", which is {"names": weights and inputs, "reason": text}.
//   training   The same for the graph of training mode, and "refusal": why that mode is not the model's.
// The graph is the JSON of a second export, which names the weights of the first.
//
// Version 2 adds two members, and may lack the graph of training mode, which the flags of dropout then give:
//   is_training  The mode of the archive's own graph, which version 1 has always in eval mode.
//   twins        For each input that the graph does not read, the input that must be the same tensor.
#pragma once

#include "formats/pt2/json_readers.h"

namespace taper::detail {

inline constexpr const char* kManifestFile = "taper/export.json";
inline constexpr const char* kTrainingGraphFile = "taper/training.json";

// Adds to `out` what the manifest says. `training_graph` is empty if the archive has none.
void read_manifest(std::string_view manifest, std::string_view training_graph, FindWeight find_weight,
                   Exported& out);

// Returns the manifest of a model whose graphs have all their guards themselves.
std::string write_manifest(const Exported& model);

}  // namespace taper::detail
