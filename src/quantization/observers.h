// Watching a model's values during calls.
#pragma once

#include "quantization/layers.h"

namespace taper::detail {

// One value for each of the signature's inputs.
using Sample = Values;

// Runs the samples in turn on a copy of the state, in eval mode where there is one. `visit` gets each node
// with the values that are alive before it.
void watch(const Exported& model, std::span<const Sample> samples,
           FunctionRef<void(const Node&, const Values&)> visit);

// Sets the range of each product's input. With `clip`, that is the one whose bytes have the least squared
// error.
void observe_ranges(const Exported& model, std::span<const Sample> samples, std::span<Layer> layers,
                    bool clip);

std::map<std::string, TensorList> inputs_by_module(const Exported& model, const Sample& sample);

// The model, to start in eval mode unless that is refused.
Exported in_eval_mode(Exported model);

}  // namespace taper::detail
