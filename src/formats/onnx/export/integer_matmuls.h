// A runtime turns a matmul or convolution of two dequantized operands into one of integers. This pass keeps
// those integers from overflowing.
#pragma once

#include "formats/onnx/export/builder.h"

namespace taper::detail::onnx {

// Rewrites the nodes of the builder's present graph.
void protect_integer_matmuls(Builder& builder);

}  // namespace taper::detail::onnx
