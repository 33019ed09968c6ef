// Chooses the 4-bit weights of a whole model on calibration data, one layer after another.
#pragma once

#include <functional>

#include "quantization/observers.h"

namespace taper::detail {

// Sets the integers and the column scales of each layer that gets 4 bits and that the samples give any input.
// `progress` is called with how many layers are done, and how many there are.
void round_on_samples(const Exported& model, std::span<const Sample> samples, std::span<Layer> layers,
                      Scheme scheme, FunctionRef<void(size_t, size_t)> progress);

}  // namespace taper::detail
