// Module, the base of all layers and models, and the containers of modules.
#pragma once

#include <taper/program.h>

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace taper::detail {
struct ModuleImpl;
}

namespace taper::nn {

// An argument of a layer's constructor or of a module's call. It is positional unless arg() gives it a name.
struct Argument {
  template <class T>
    requires std::is_arithmetic_v<T>
  Argument(T number) : value(Scalar(number)) {}
  Argument(std::nullopt_t /*none*/) {}
  Argument(const char* text) : value(std::string(text)) {}
  Argument(std::string text) : value(std::move(text)) {}
  Argument(Shape sizes) : value(std::move(sizes)) {}
  Argument(DType dtype) : value(dtype) {}
  Argument(Tensor tensor) : value(std::move(tensor)) {}
  Argument(TensorList tensors) : value(std::move(tensors)) {}

  std::variant<std::monostate, Scalar, std::string, Shape, DType, Tensor, TensorList> value;
  std::string name;
};

// Makes a keyword argument: arg("padding", 1) is Python's padding=1.
inline Argument arg(std::string name, Argument argument) {
  argument.name = std::move(name);
  return argument;
}

// The result of registering a hook on a module.
class ModuleHook {
 public:
  // Removes the hook.
  void remove() const { remove_(); }

  // For Taper's own use.
  std::function<void()> remove_;
};

// A tree of named parameters, buffers and submodules. A Module is a handle: its copies are the same module.
class Module {
 public:
  // Makes a module with nothing in it.
  Module();
  // Wraps a loaded program, so that it can be a part of a larger model.
  Module(const Program& program);
  // Wraps a function as a module without parameters.
  explicit Module(std::function<Tensor(const Tensor&)> forward);

  // Calls the module and returns its first result. A layer takes the arguments of its forward() in PyTorch.
  template <class... A>
  Tensor operator()(const A&... arguments) const {
    return call({Argument(arguments)...}).at(0);
  }
  // Calls the module and returns all of its results, with any nesting flattened.
  TensorList call(const std::vector<Argument>& arguments) const;
  // Sets what operator() and call() run. A module of your own needs this before a container can call it.
  void set_forward(std::function<TensorList(const TensorList&)> forward) const;

  // Each of these replaces whatever has that name. A new parameter is made to require grad.
  Tensor register_parameter(const std::string& name, const Tensor& tensor) const;
  Tensor register_buffer(const std::string& name, const Tensor& tensor, bool persistent = true) const;
  template <std::derived_from<Module> M>
  M register_module(const std::string& name, M module) const {
    add_module(name, module);
    return module;
  }
  void add_module(const std::string& name, const Module& module) const;

  // Returns this module and all modules in it with their dotted names. A shared module appears once.
  std::vector<std::pair<std::string, Module>> named_modules() const;
  // Returns the direct submodules with their names.
  std::vector<std::pair<std::string, Module>> named_children() const;
  // Returns the name of a built-in layer, or of the layer that a part of a program was, such as
  // "BatchNorm2d". For any other module it is empty.
  const std::string& layer_name() const;

  // Calls `hook` with the inputs before each call. Unless its result is empty, that takes the inputs' place.
  ModuleHook register_forward_pre_hook(std::function<TensorList(const TensorList&)> hook) const;
  // Calls `hook` with the inputs and the results after each call. Unless its own result is empty, that takes
  // the results' place.
  ModuleHook register_forward_hook(
      std::function<TensorList(const TensorList&, const TensorList&)> hook) const;

  // These take a dotted name, such as "encoder.layers.0".
  Module get_submodule(std::string_view name) const;
  void set_submodule(std::string_view name, const Module& module) const;
  Tensor get_parameter(std::string_view name) const { return named_parameters(false).at(name); }
  Tensor get_buffer(std::string_view name) const { return named_buffers(false).at(name); }

  // These return the tensors of this module and of all modules in it. With `remove_duplicate`, a tied tensor
  // appears under its first name only.
  TensorList parameters() const;
  TensorDict named_parameters(bool remove_duplicate = true) const;
  TensorDict named_buffers(bool remove_duplicate = true) const;
  // Returns the parameters and persistent buffers, which share memory with the module.
  TensorDict state_dict() const;
  // Copies the values in. On any mismatch it throws, and changes nothing.
  void load_state_dict(const TensorDict& state, bool strict = true) const;

  // These set and return the mode. A change reaches all submodules.
  const Module& train(bool mode = true) const;
  const Module& eval() const { return train(false); }
  bool training() const;
  // Sets requires_grad on all parameters.
  const Module& requires_grad_(bool requires_grad = true) const;
  // Removes the gradients of all parameters.
  void zero_grad() const;
  // Converts the floating-point parameters and buffers in place.
  const Module& to(DType dtype) const;
  // Moves all parameters and buffers in place.
  const Module& to(Device device) const;
  // Returns a deep copy, which has parameters and buffers of its own.
  Module clone() const;

  // The members that end in an underscore are for Taper's own use.
  detail::ModuleImpl& impl_() const { return *shared_; }

 protected:
  // The function is given the module that was called, so that a clone runs on its own parameters.
  using Forward_ = std::function<TensorList(const Module&, const std::vector<Argument>&)>;
  void set_forward_(Forward_ forward) const;
  void set_layer_name_(std::string_view name) const;
  // Returns a parameter or buffer of this module itself, or an undefined tensor if there is none of that
  // name.
  Tensor own_tensor_(std::string_view name) const;

 private:
  std::shared_ptr<detail::ModuleImpl> shared_;
};

// Calls its submodules in order, each on the result of the one before. They are named "0", "1" and so on.
struct Sequential : Module {
  // These start with the given modules.
  explicit Sequential(const std::vector<Module>& modules = {});
  Sequential(std::initializer_list<Module> modules) : Sequential(std::vector(modules)) {}
  // Adds a module at the end.
  void append(const Module& module) const;
  // Returns a submodule. A negative index counts from the end.
  Module operator[](int64_t index) const;
  // Returns the number of submodules.
  int64_t size() const;
};
// A list of submodules, for a model that calls them itself.
using ModuleList = Sequential;

}  // namespace taper::nn

namespace taper::func {
// Calls the module with `tensors` in place of the parameters and buffers that have their names.
TensorList functional_call(const nn::Module& module, const TensorDict& tensors, const TensorList& inputs);
}  // namespace taper::func
