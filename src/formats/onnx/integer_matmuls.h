// A runtime turns a product of two dequantized operands into one of integers. This keeps that from
// overflowing.
#pragma once

#include "formats/onnx/builder.h"

namespace taper::detail::onnx {

// Rewrites the statements of the builder's present block.
void protect_integer_products(Builder& builder);

}  // namespace taper::detail::onnx
