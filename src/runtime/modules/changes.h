// Finding how a front end's tree of modules differs from the model's.
#pragma once

#include "runtime/modules/front.h"
#include "runtime/modules/mixed_modes.h"
#include "runtime/modules/module_tree.h"

namespace taper::detail {

// A module whose calls the front end must make, in place of the graph's nodes.
struct LiveModule {
  // It is null if the module was removed, so that any call of it is an error.
  const FrontModule* module;
  bool is_only_hooked = false;
};

// The changes inside one part. They refer to the FrontModule that they were found in.
struct Changes {
  // Whether the model, with its own weights, no longer computes what the tree does in some mode.
  bool changes_model() const {
    return !live.empty() || !substitutes.empty() || !absent.empty() || is_chained;
  }
  bool any() const { return changes_model() || !modes.in_other_mode.empty(); }

  Modes modes;
  std::map<std::string, LiveModule> live = {};  // By path.
  // It is empty, or has an entry for each weight, which is undefined unless another tensor has its place.
  TensorList substitutes = {};
  std::vector<size_t> absent = {};  // The weights that the tree no longer has.
  // The replacements of modules that left no trace in the graph, by their paths.
  std::vector<std::pair<std::string, const FrontModule*>> untraced = {};
  // Whether the part is a Sequential that must call its children itself, as the graph has no place for one.
  bool is_chained = false;
};

// Compares `front` with module `scope` of the tree. `weights` are the session's. It throws for a change that
// could have no effect on the graph, though it would have one in PyTorch.
Changes find_changes(const ModuleTree& tree, size_t scope, const FrontModule& front,
                     const TensorList& weights);

// Whether the user's tensor is that weight of the session.
inline bool is_handle_to(const Tensor& tensor, const Tensor& weight) {
  return tensor.impl_().tracking == weight.impl_().tracking;
}

}  // namespace taper::detail
