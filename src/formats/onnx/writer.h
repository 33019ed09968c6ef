// Writing an ONNX model to a file.
#pragma once

#include "formats/onnx/model.h"

namespace taper::detail::onnx {

// If the model is over protobuf's limit of 2 GB, the weights go to a second file, whose name has ".data"
// added.
void write_model(const Model& model, const std::string& path);

}  // namespace taper::detail::onnx
