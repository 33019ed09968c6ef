// Converting an exported model to an ONNX model.
#pragma once

#include "formats/onnx/model.h"
#include "graph/exported.h"

namespace taper::detail::onnx {

// `graph` is the model's graph in the mode to export. A weight or an input that the graph writes becomes both
// an input and an output, whose name has ".next" added.
Model export_model(const Exported& model, const Graph& graph);

}  // namespace taper::detail::onnx
