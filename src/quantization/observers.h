// Runs a model on sample inputs, and observes the values inside it.
#pragma once

#include <map>
#include <span>
#include <string>

#include "quantization/layers.h"

namespace taper::detail {

// The arguments of one call: a value for each input of the model's signature.
using Sample = Values;

// Sets the input range of each use in those layers. It runs from the minimum to the maximum, and includes 0.
// With `clip`, it is narrowed to the range whose quantization has the lowest squared error.
void observe_ranges(const Exported& model, std::span<const Sample> samples, std::span<Layer> layers,
                    bool clip);

// Marks the linear layers whose inputs lose much more with one range for each row than with one for each
// group.
void observe_outliers(const Exported& model, std::span<const Sample> samples, std::span<Layer> layers);

// Returns, by each module's path, the tensors that enter it when the model runs on the sample.
std::map<std::string, TensorList> inputs_by_module(const Exported& model, const Sample& sample);

// Returns the model set to start in eval mode, or unchanged if it has no such mode.
Exported in_eval_mode(Exported model);

}  // namespace taper::detail
