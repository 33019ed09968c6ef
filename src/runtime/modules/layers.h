// Recognizing PyTorch's layers among a model's modules, and reading their options from the graph.
#pragma once

#include "runtime/modules/module_tree.h"

namespace taper::detail {

// Returns TreeModule::layer. An export records the class only of a module that it saw called, and not that
// class's bases. So this also goes by the module's children and operators.
std::string infer_layer(const ModuleTree& tree, size_t module);

struct LayerOptions {
  // By the names of the constructor's parameters, such as "in_features". It is empty if they are not known.
  std::map<std::string, Value> values;
  // Whether they are known, and a new layer with these options and weights would do all that the module does.
  bool are_complete = false;
};
LayerOptions options_of_layer(const ModuleTree& tree, size_t module);

}  // namespace taper::detail
