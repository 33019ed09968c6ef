// What a Module is, and the table of C++'s layers.
#pragma once

#include <taper/nn.h>

#include "core/dispatch/bind.h"

namespace taper::detail {

// Values by name, in the order of a signature.
class Settings {
 public:
  Settings() = default;
  // The signature has words such as "size" and "bias=True". `callee` is for errors.
  Settings(std::string_view callee, std::string_view signature, std::span<const Argument> arguments);

  const Value* find(std::string_view name) const;
  const Value& operator[](std::string_view name) const;
  int64_t number(std::string_view name) const { return (*this)[name].as<int64_t>(); }
  bool flag(std::string_view name) const { return (*this)[name].as<bool>(); }
  Tensor tensor(std::string_view name) const { return (*this)[name].as<Tensor>(); }
  void set(std::string_view name, Value value);

  std::vector<std::pair<std::string, Value>> items;
};

struct LayerKind {
  std::string_view name;
  std::string_view signature;  // Of the constructor, without `device` and `dtype`, which every one takes.
  std::string_view inputs;     // That of the call.
  // Without `forward`, this operator takes the inputs, and then tensors and settings by its arguments' names.
  std::string_view op = {};
  void (*build)(ModuleState&) = nullptr;  // Checks the settings, and adds the tensors and the children.
  void (*reset)(ModuleState&) = nullptr;  // Gives its own tensors their first values.
  Values (*forward)(ModuleState&, const Settings& inputs) = nullptr;
};

std::span<const LayerKind> basic_layers();
std::span<const LayerKind> sequence_layers();
const LayerKind& find_layer(std::string_view name);

struct ModuleState {
  enum class Role : uint8_t { parameter, buffer, transient_buffer };
  struct Slot {
    std::string name;
    Tensor tensor;  // It may be undefined, as a bias that is left out is.
    Role role;
  };

  // Becomes a new layer.
  void build(const LayerKind& layer, std::span<const Argument> arguments);
  // By `override` if there is one, and otherwise as the layer or program that it is.
  Values call(const Values& inputs);
  Values run(std::span<const Argument> inputs);
  // Calls the operator as LayerKind describes.
  Values run_operator(std::string_view name, const Values& inputs) const;

  Slot* find_slot(std::string_view name);
  Tensor tensor(std::string_view name) { return find_slot(name) ? find_slot(name)->tensor : Tensor(); }
  void put(const std::string& name, const Tensor& tensor, Role role);
  void put_child(const std::string& name, const nn::Module& child);
  void remove(std::string_view name);
  // With no values yet.
  void add_parameter(const std::string& name, const Shape& shape, bool present = true);
  void add_layer(const std::string& name, std::string_view layer, const std::vector<Argument>& arguments);
  ModuleState* find_child(std::string_view name) const;
  ModuleState& child(std::string_view name) const;
  Tensor call_child(std::string_view name, const Values& inputs) const {
    return child(name).call(inputs).at(0).get<Tensor>();
  }

  const LayerKind* kind = nullptr;
  Settings settings;
  std::vector<Slot> slots;
  std::vector<std::pair<std::string, nn::Module>> children;
  std::optional<Program> program;
  TensorDict substitutes;  // For the program's weights, during a functional call.
  std::function<Values(const Values&)> override;
  bool training = true;
};

// Where a functional call has put another tensor: the module, and what stood under that name.
struct Substitution {
  nn::Module module;
  std::string name;
  Tensor original;
};

// Puts `tensors` in the places of those names, and with `tie_weights` in all that share a tensor with one.
std::vector<Substitution> substitute_tensors(const nn::Module& module, const TensorDict& tensors,
                                             bool tie_weights);
void restore_tensors(const std::vector<Substitution>& substitutions);

}  // namespace taper::detail
