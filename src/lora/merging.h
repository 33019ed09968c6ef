// Reads and replaces the weights of layers as floats, however the model stores them. Merging is built on
// that.
#pragma once

#include "lora/adapters.h"

namespace taper::lora {

// Float weights by the names of their layers. Each has BaseLayer::shape, and applies to the layer's float
// input.
using Matrices = std::map<std::string, Tensor>;

// Returns the present weights of those layers. The model's weights must have their values.
Matrices read_matrices(Exported& model, const std::set<std::string>& names);

// Gives each layer a new weight of its own, so a layer that was tied to another is no longer. A quantized
// layer gets 8-bit integers, or with `dequantize` floats and an input that is no longer rounded.
void replace_matrices(Exported& model, const Matrices& matrices, bool dequantize);

// Adds each adapter's update to its layer's weight, and removes the adapters.
void merge_adapters(Exported& model, bool dequantize);

}  // namespace taper::lora
