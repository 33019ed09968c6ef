// Quantizing a graph is two steps, so that training may come between: rounding is first imitated in floats,
// and then the weights are replaced.
#pragma once

#include "quantization/layers.h"

namespace taper::detail {

enum class Scheme : uint8_t { int8_dynamic, int8_static, int8_weight, int4_weight };

// Nothing is rounded on behalf of a node in the `excluded` modules.
Exported with_fake_quantization(Exported model, std::span<const Layer> layers, Scheme scheme,
                                std::span<const std::string> excluded);
// Replaces each weight that is fake-quantized with integers and scales, and drops those that are left unused.
Exported with_quantized_weights(Exported model);

}  // namespace taper::detail
