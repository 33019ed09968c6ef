// Reads and writes a folder of adapters in PEFT's format.
#pragma once

#include "lora/adapters.h"

namespace taper::lora {

// What a folder holds, checked against the model that it is for.
struct AdapterFiles {
  Adapters adapters;
  TensorDict weights;  // Other weights that were trained with the adapters, by their names in the model.
  // PEFT saves the weight of an adapted embedding too, changed or not. These are by their layers' names.
  TensorDict base_matrices;
};

AdapterFiles read_adapter_files(const std::string& folder, const BaseLayers& layers);

// Writes the model's adapters, and the state of each module that has another parameter that requires grad.
void write_adapter_files(const std::string& folder, const Exported& model, const BaseLayers& layers);

}  // namespace taper::lora
