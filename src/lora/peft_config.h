// Reads and writes adapter_config.json, in which PEFT keeps the settings of a set of adapters.
#pragma once

#include "lora/adapters.h"

namespace taper::lora {

struct PeftConfig {
  std::map<std::string, Options> options;  // By the names of layers.
  // Whether the adapters were trained with the update of each nn.MultiheadAttention's out_proj counted twice.
  bool doubles_out_proj;
};

// Returns what the file says of those layers. It throws if the file asks for anything that plain LoRA lacks,
// such as DoRA.
PeftConfig read_peft_config(std::string_view text, const std::set<std::string>& layers);

// Returns the file with which PEFT gives a model exactly those adapters. `saved_modules` are the modules
// whose whole state is saved beside the adapters.
std::string write_peft_config(const Exported& model, const BaseLayers& layers, const Adapters& adapters,
                              const std::set<std::string>& saved_modules);

// Whether the layer is the out_proj of an nn.MultiheadAttention, which PEFT adapts only with its parent.
inline bool is_adapted_with_parent(const BaseLayers& layers, const std::string& name) {
  return layers.at(name).is_uncalled && layers.contains(parent_of(name));
}

}  // namespace taper::lora
