// The data behind a Module handle, and helpers for the layers.
#pragma once

#include <taper/nn/layer.h>

#include "base/check.h"

namespace taper::detail {

struct PartLink;

struct ModuleImpl {
  // A transient buffer is left out of the state dict.
  enum class Kind : uint8_t { parameter, buffer, transient_buffer };
  struct NamedTensor {
    std::string name;
    Tensor tensor;  // It is undefined where an option leaves it out, as with bias=False.
    Kind kind;
  };
  struct Child {
    std::string name;
    nn::Module module;
  };

  // These return null if the name is not there.
  NamedTensor* find_tensor(std::string_view name);
  nn::Module* find_child(std::string_view name);

  // Tensors and children share one set of names, so each of these replaces either. An entry that replaces one
  // of its own sort keeps that one's position in the state dict.
  void set_tensor(const std::string& name, const Tensor& tensor, Kind kind);
  void set_child(const std::string& name, const nn::Module& child);

  std::vector<NamedTensor> tensors;
  std::vector<Child> children;
  std::function<TensorList(const nn::Module&, const std::vector<nn::Argument>&)> forward;
  bool training = true;
  std::string layer_name;
  // A pre-hook is given no results.
  using HookFunction = std::function<TensorList(const TensorList&, const TensorList&)>;
  std::vector<std::shared_ptr<HookFunction>> pre_hooks;
  std::vector<std::shared_ptr<HookFunction>> hooks;
  // It is null unless the module is a part of a program. See program_tree.cpp.
  std::shared_ptr<PartLink> part;
  // If it is set, train() calls it first.
  std::function<void(bool)> before_train;

  // A module that wraps a program has the program's weights as well as its own tensors.
  std::optional<Program> program;
  TensorDict program_substitutes;  // It is empty outside a functional call.
};

// Returns the arguments of a function that takes only tensors. Lists are spread out, and None is undefined.
TensorList flatten_arguments(const std::vector<nn::Argument>& arguments);

// Returns a direct submodule, which must exist.
const nn::Module& child_of(const nn::Module& module, std::string_view name);

// Returns a tensor whose values are not yet set.
Tensor empty_for(const nn::Placement& placement, const Shape& shape);
// Registers a parameter whose values are not yet set. One that is not `present` is registered as undefined.
Tensor add_parameter(const nn::Module& module, const std::string& name, const Shape& shape,
                     const nn::Placement& placement, bool present = true);

// Repeats a single size for each of `dims` dimensions. Any longer list is returned as it is.
inline Shape per_dimension(const Shape& sizes, int dims) {
  return sizes.size() == 1 ? Shape::filled(dims, sizes[0]) : sizes;
}

// Returns the number by which ATen's operators know a reduction.
inline int64_t reduction_code(std::string_view name) {
  if (name == "none") return 0;
  if (name == "mean") return 1;
  if (name == "sum") return 2;
  fail("the reduction must be 'none', 'mean' or 'sum', not '{}'", name);
}

}  // namespace taper::detail
