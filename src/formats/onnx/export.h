// A program as an ONNX model.
#pragma once

#include "formats/onnx/model.h"
#include "graph/exported.h"

namespace taper::detail::onnx {

// `graph` is the model's, in the mode to export. What it writes of its weights and inputs is both an input
// and an output.
Model export_model(const Exported& model, const Graph& graph);

}  // namespace taper::detail::onnx
