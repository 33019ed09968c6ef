// Rewrites an exported graph into its quantized form. That takes two steps, so that training may come between
// them: rounding is first imitated in floats, and then the weights are replaced with integers.
//
// The result has PyTorch's own form, in which integers are dequantized for a float operator. The optimizer
// later turns such pairs into integer kernels.
#pragma once

#include <span>
#include <string>

#include "quantization/layers.h"

namespace taper::detail {

// What a weight's name gets at its end, to name the buffer of its scales and that of its column scales.
inline constexpr const char* kScaleSuffix = "_scale";
inline constexpr const char* kBalanceSuffix = "_balance";

// Makes `node` dequantize those values of the graph to `dtype`. `uneven` is as for quantize_weight.
void set_dequantization(Node& node, const IntegerWeight& weight, DType dtype, bool uneven);

// Inserts fake quantization of the layers' weights, and of their inputs if the scheme quantizes activations.
// Nodes in the `excluded` modules are left as they are.
Exported with_fake_quantization(Exported model, std::span<const Layer> layers, Scheme scheme,
                                std::span<const std::string> excluded);

// Replaces each fake-quantized weight with integers and scales, and drops the float weights that become
// unused. The `layers` that have their integers already get those.
Exported with_quantized_weights(Exported model, std::span<const Layer> layers = {});

}  // namespace taper::detail
