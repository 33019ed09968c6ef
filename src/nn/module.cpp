#include "nn/module.h"

#include <taper/ops.h>

#include <algorithm>
#include <map>
#include <set>

#include "autograd/tape.h"
#include "formats/tensors/state_dict.h"

namespace taper::detail {
namespace {

using nn::Module;
using TensorKind = ModuleImpl::Kind;

// Calls body(module, prefix) for the module and then for every module inside it. A prefix ends in a dot.
void for_each_module(const Module& module, FunctionRef<void(const Module&, const std::string&)> body,
                     const std::string& prefix = "") {
  body(module, prefix);
  for (const auto& [name, child] : module.impl_().children) for_each_module(child, body, prefix + name + ".");
}

// Gathers the defined tensors of the given kinds under their dotted names. `of_program` gives the same
// tensors of a wrapped program. As in PyTorch, each module's parameters come before its buffers.
TensorDict gather_tensors(const Module& root, std::initializer_list<TensorKind> kinds,
                          TensorDict (Program::*of_program)() const, bool remove_duplicate) {
  TensorDict found;
  std::set<const TensorImpl*> seen;
  for_each_module(root, [&](const Module& module, const std::string& prefix) {
    const auto add = [&](const std::string& name, const Tensor& tensor) {
      if (!tensor.defined()) return;
      const bool is_new = seen.insert(&tensor.impl_()).second;
      if (is_new || !remove_duplicate) found[prefix + name] = tensor;
    };
    for (const bool wants_parameters : {true, false}) {
      for (const auto& [name, tensor, kind] : module.impl_().tensors) {
        const bool is_parameter = kind == TensorKind::parameter;
        if (is_parameter == wants_parameters && std::ranges::count(kinds, kind) > 0) add(name, tensor);
      }
    }
    if (const std::optional<Program>& program = module.impl_().program) {
      for (const auto& [name, tensor] : (*program.*of_program)()) add(name, tensor);
    }
  });
  return found;
}

// `copies` remembers the copy of each tensor, so that tied weights stay tied.
Module deep_copy(const Module& module, std::map<const TensorImpl*, Tensor>& copies) {
  check(!module.impl_().program, "a module that holds a program cannot be cloned. Load the program again");
  Module copy;
  copy.impl_() = module.impl_();
  for (ModuleImpl::NamedTensor& entry : copy.impl_().tensors) {
    if (!entry.tensor.defined()) continue;
    Tensor& own = copies[&entry.tensor.impl_()];
    if (!own.defined()) own = entry.tensor.detach().clone().requires_grad_(entry.tensor.requires_grad());
    own.impl_().is_parameter = entry.tensor.impl_().is_parameter;
    entry.tensor = own;
  }
  for (ModuleImpl::Child& child : copy.impl_().children) child.module = deep_copy(child.module, copies);
  return copy;
}

nn::ModuleHook add_hook(const std::shared_ptr<ModuleImpl>& module, decltype(&ModuleImpl::hooks) list,
                        ModuleImpl::HookFunction function) {
  const auto& hook =
      ((*module).*list).emplace_back(std::make_shared<ModuleImpl::HookFunction>(std::move(function)));
  return {[weak_module = std::weak_ptr(module), weak_hook = std::weak_ptr(hook), list] {
    if (const std::shared_ptr<ModuleImpl> alive = weak_module.lock())
      std::erase((*alive).*list, weak_hook.lock());
  }};
}

void check_member_name(const std::string& name) {
  check(!name.empty() && name.find('.') == std::string::npos,
        "'{}' is empty or has a dot, and so cannot name a part of a module", name);
}

// While it lives, a module has other tensors in place of some of its parameters and buffers. A tensor also
// replaces every weight that is tied to the one that it names.
class ScopedSubstitution {
 public:
  ScopedSubstitution(const Module& root, const TensorDict& tensors) {
    const std::map<const TensorImpl*, Tensor> substitutes = by_original(root, tensors);
    const auto substitute_for = [&](const Tensor& original) {
      const auto found = original.defined() ? substitutes.find(&original.impl_()) : substitutes.end();
      return found == substitutes.end() ? Tensor() : found->second;
    };
    // All changes are listed before any is made, as one module may appear twice in the tree.
    for_each_module(root, [&](const Module& module, const std::string& /*prefix*/) {
      for (const auto& [name, original, kind] : module.impl_().tensors) {
        const Tensor substitute = substitute_for(original);
        if (substitute.defined()) changes_.push_back({module, name, original, substitute});
      }
      const std::optional<Program>& program = module.impl_().program;
      if (!program) return;
      for (const TensorDict& weights : {program->named_parameters(), program->named_buffers()}) {
        for (const auto& [name, original] : weights) {
          const Tensor substitute = substitute_for(original);
          if (substitute.defined()) changes_.push_back({module, name, Tensor(), substitute});
        }
      }
    });
    for (const auto& [module, name, original, substitute] : changes_) {
      if (original.defined())
        module.impl_().find_tensor(name)->tensor = substitute;
      else
        module.impl_().program_substitutes[name] = substitute;
    }
  }
  ScopedSubstitution(const ScopedSubstitution&) = delete;
  ScopedSubstitution& operator=(const ScopedSubstitution&) = delete;

  ~ScopedSubstitution() {
    for (const auto& [module, name, original, substitute] : changes_) {
      module.impl_().program_substitutes = {};
      if (ModuleImpl::NamedTensor* entry = module.impl_().find_tensor(name)) entry->tensor = original;
    }
  }

 private:
  struct Change {
    Module module;
    std::string name;
    Tensor original;  // It is undefined for a weight of a wrapped program.
    Tensor substitute;
  };

  static std::map<const TensorImpl*, Tensor> by_original(const Module& root, const TensorDict& tensors) {
    TensorDict originals = root.named_parameters(false);
    for (const auto& [name, buffer] : root.named_buffers(false)) originals[name] = buffer;
    std::map<const TensorImpl*, Tensor> substitutes;
    for (const auto& [name, tensor] : tensors) {
      check(originals.contains(name), "there is no parameter or buffer '{}'", name);
      const Tensor& first = substitutes.try_emplace(&originals.at(name).impl_(), tensor).first->second;
      check(is_same(first, tensor), "'{}' is tied to a weight that was given another value", name);
    }
    return substitutes;
  }

  std::vector<Change> changes_;
};

}  // namespace

TensorList flatten_arguments(const std::vector<nn::Argument>& arguments) {
  TensorList tensors;
  for (const nn::Argument& argument : arguments) {
    if (const auto* list = std::get_if<TensorList>(&argument.value)) {
      tensors.insert(tensors.end(), list->begin(), list->end());
    } else if (const auto* tensor = std::get_if<Tensor>(&argument.value)) {
      tensors.push_back(*tensor);
    } else if (std::holds_alternative<std::monostate>(argument.value)) {
      tensors.emplace_back();
    } else {
      fail_type("this module takes only tensors, but argument {} is not one", tensors.size());
    }
  }
  return tensors;
}

ModuleImpl::NamedTensor* ModuleImpl::find_tensor(std::string_view name) {
  const auto found = std::ranges::find(tensors, name, &NamedTensor::name);
  return found == tensors.end() ? nullptr : &*found;
}

Module* ModuleImpl::find_child(std::string_view name) {
  const auto found = std::ranges::find(children, name, &Child::name);
  return found == children.end() ? nullptr : &found->module;
}

void ModuleImpl::set_tensor(const std::string& name, const Tensor& tensor, Kind kind) {
  check_member_name(name);
  std::erase_if(children, [&](const Child& child) { return child.name == name; });
  if (NamedTensor* entry = find_tensor(name))
    *entry = {name, tensor, kind};
  else
    tensors.push_back({name, tensor, kind});
}

void ModuleImpl::set_child(const std::string& name, const Module& child) {
  check_member_name(name);
  for_each_module(child, [&](const Module& inner, const std::string& /*prefix*/) {
    check(&inner.impl_() != this, "a module cannot be a part of itself");
  });
  std::erase_if(tensors, [&](const NamedTensor& entry) { return entry.name == name; });
  if (Module* present = find_child(name))
    *present = child;
  else
    children.push_back({name, child});
}

const Module& child_of(const Module& module, std::string_view name) {
  const Module* child = module.impl_().find_child(name);
  if (!child) fail("the module has no child '{}'", name);
  return *child;
}

Tensor empty_for(const nn::Placement& placement, const Shape& shape) {
  return empty(shape, placement.dtype, std::nullopt, placement.device);
}

Tensor add_parameter(const Module& module, const std::string& name, const Shape& shape,
                     const nn::Placement& placement, bool present) {
  return module.register_parameter(name, present ? empty_for(placement, shape).requires_grad_() : Tensor());
}

void build_layer(std::string_view name, const nn::Placement& placement, const std::function<void()>& build) {
  const EagerScope eagerly;
  with_error_context(name, [&] {
    check(!placement.device || !placement.device->is_meta(), "a layer cannot be made on the meta device");
    build();
  });
}

}  // namespace taper::detail

namespace taper::nn {

using namespace detail;

Module::Module() : shared_(std::make_shared<ModuleImpl>()) {}

Module::Module(const Program& program) : Module() {
  shared_->program = program;
  set_forward_([program](const Module& self, const std::vector<nn::Argument>& arguments) {
    const TensorDict& substitutes = self.impl_().program_substitutes;
    const TensorList inputs = flatten_arguments(arguments);
    return substitutes.empty() ? program(inputs) : func::functional_call(program, substitutes, inputs);
  });
}

Module::Module(std::function<Tensor(const Tensor&)> forward) : Module() {
  set_forward(
      [forward = std::move(forward)](const TensorList& inputs) { return TensorList{forward(inputs.at(0))}; });
}

TensorList Module::call(const std::vector<nn::Argument>& arguments) const {
  check(shared_->forward != nullptr, "the module has no forward. Give it one with set_forward()");
  if (shared_->pre_hooks.empty() && shared_->hooks.empty()) return shared_->forward(*this, arguments);
  std::vector<nn::Argument> given = arguments;
  // A hook may remove itself, so the lists are copied.
  for (const auto& hook : std::vector(shared_->pre_hooks)) {
    const TensorList changed = (*hook)(flatten_arguments(given), {});
    if (!changed.empty()) given.assign(changed.begin(), changed.end());
  }
  TensorList results = shared_->forward(*this, given);
  for (const auto& hook : std::vector(shared_->hooks)) {
    TensorList changed = (*hook)(flatten_arguments(given), results);
    if (!changed.empty()) results = std::move(changed);
  }
  return results;
}

ModuleHook Module::register_forward_pre_hook(std::function<TensorList(const TensorList&)> hook) const {
  return add_hook(
      shared_, &ModuleImpl::pre_hooks,
      [hook = std::move(hook)](const TensorList& inputs, const TensorList&) { return hook(inputs); });
}

ModuleHook Module::register_forward_hook(
    std::function<TensorList(const TensorList&, const TensorList&)> hook) const {
  return add_hook(shared_, &ModuleImpl::hooks, std::move(hook));
}

const std::string& Module::layer_name() const { return shared_->layer_name; }
void Module::set_layer_name_(std::string_view name) const { shared_->layer_name = name; }

void Module::set_forward(std::function<TensorList(const TensorList&)> forward) const {
  set_forward_([forward = std::move(forward)](const Module&, const std::vector<nn::Argument>& arguments) {
    for (const nn::Argument& argument : arguments)
      check(argument.name.empty(), "a module's own forward takes no named arguments");
    return forward(flatten_arguments(arguments));
  });
}

void Module::set_forward_(Forward_ forward) const { shared_->forward = std::move(forward); }

Tensor Module::own_tensor_(std::string_view name) const {
  const ModuleImpl::NamedTensor* entry = shared_->find_tensor(name);
  return entry ? entry->tensor : Tensor();
}

Tensor Module::register_parameter(const std::string& name, const Tensor& tensor) const {
  if (tensor.defined()) {
    check(tensor.is_leaf(), "parameter '{}' must be a leaf. Detach it first", name);
    // A tensor that is a parameter already may have been frozen on purpose.
    if (!tensor.impl_().is_parameter) tensor.requires_grad_(!is_integral(tensor.dtype()));
    tensor.impl_().is_parameter = true;
  }
  shared_->set_tensor(name, tensor, TensorKind::parameter);
  return tensor;
}

Tensor Module::register_buffer(const std::string& name, const Tensor& tensor, bool persistent) const {
  shared_->set_tensor(name, tensor, persistent ? TensorKind::buffer : TensorKind::transient_buffer);
  return tensor;
}

void Module::add_module(const std::string& name, const Module& module) const {
  shared_->set_child(name, module);
}

Module Module::get_submodule(std::string_view name) const {
  const std::string wanted = name.empty() ? "" : format("{}.", name);
  std::optional<Module> found;
  for_each_module(*this, [&](const Module& module, const std::string& prefix) {
    if (prefix == wanted) found = module;
  });
  check(found.has_value(), "there is no submodule '{}'", name);
  return *found;
}

void Module::set_submodule(std::string_view name, const Module& module) const {
  check(!name.empty(), "a module cannot replace itself");
  const size_t dot = name.rfind('.');
  get_submodule(name.substr(0, dot == std::string_view::npos ? 0 : dot))
      .add_module(std::string(name.substr(dot + 1)), module);
}

std::vector<std::pair<std::string, Module>> Module::named_modules() const {
  std::vector<std::pair<std::string, Module>> found;
  std::set<const ModuleImpl*> seen;
  for_each_module(*this, [&](const Module& module, const std::string& prefix) {
    if (seen.insert(&module.impl_()).second) found.emplace_back(prefix.substr(0, prefix.size() - 1), module);
  });
  return found;
}

std::vector<std::pair<std::string, Module>> Module::named_children() const {
  std::vector<std::pair<std::string, Module>> found;
  for (const auto& [name, child] : shared_->children) found.emplace_back(name, child);
  return found;
}

TensorList Module::parameters() const {
  TensorList tensors;
  for (const auto& [name, tensor] : named_parameters()) tensors.push_back(tensor);
  return tensors;
}

TensorDict Module::named_parameters(bool remove_duplicate) const {
  return gather_tensors(*this, {TensorKind::parameter}, &Program::named_parameters, remove_duplicate);
}

TensorDict Module::named_buffers(bool remove_duplicate) const {
  return gather_tensors(*this, {TensorKind::buffer, TensorKind::transient_buffer}, &Program::named_buffers,
                        remove_duplicate);
}

TensorDict Module::state_dict() const {
  const EagerScope eagerly;
  const TensorDict tensors =
      gather_tensors(*this, {TensorKind::parameter, TensorKind::buffer}, &Program::state_dict, false);
  TensorDict state;
  for (const auto& [name, tensor] : tensors) state[name] = bare(tensor);
  return state;
}

void Module::load_state_dict(const TensorDict& state, bool strict) const {
  copy_state_dict(state_dict(), state, strict);
}

const Module& Module::train(bool mode) const {
  for_each_module(*this, [&](const Module& module, const std::string& /*prefix*/) {
    if (module.shared_->program) module.shared_->program->train(mode);
    if (module.shared_->before_train) module.shared_->before_train(mode);
    module.shared_->training = mode;
  });
  return *this;
}

bool Module::training() const { return shared_->training; }

const Module& Module::requires_grad_(bool requires_grad) const {
  for (const Tensor& t : parameters()) t.requires_grad_(requires_grad && !is_integral(t.dtype()));
  return *this;
}

void Module::zero_grad() const {
  for (const Tensor& t : parameters()) t.set_grad({});
}

const Module& Module::to(DType dtype) const {
  check(is_floating_point(dtype), "a module can be converted only to a floating-point dtype, not {}", dtype);
  const NoGrad no_grad;
  for (const TensorDict& tensors : {named_parameters(), named_buffers()}) {
    for (const auto& [name, t] : tensors) {
      if (is_floating_point(t.dtype())) set_data(t, t.to(dtype));
    }
  }
  return *this;
}

const Module& Module::to(Device device) const {
  check(!device.is_meta(), "a module cannot move to the meta device");
  for (const TensorDict& tensors : {named_parameters(), named_buffers()}) {
    for (const auto& [name, t] : tensors) set_data(t, moved(bare(t), device));
  }
  return *this;
}

Module Module::clone() const {
  std::map<const TensorImpl*, Tensor> copies;
  return deep_copy(*this, copies);
}

Sequential::Sequential(const std::vector<Module>& modules) {
  set_layer_name_("Sequential");
  set_forward_([](const Module& self, const std::vector<nn::Argument>& arguments) {
    if (arguments.size() != 1 || (!arguments[0].name.empty() && arguments[0].name != "input"))
      fail_type("Sequential: it takes one argument, 'input'");
    nn::Argument value = arg("", arguments[0]);
    for (const ModuleImpl::Child& child : self.impl_().children) value = child.module(value);
    return flatten_arguments({value});
  });
  for (const Module& module : modules) append(module);
}

void Sequential::append(const Module& module) const { add_module(std::to_string(size()), module); }

Module Sequential::operator[](int64_t index) const {
  check_index(index >= -size() && index < size(), "index {} is out of range for {} modules", index, size());
  return impl_().children[index < 0 ? index + size() : index].module;
}

int64_t Sequential::size() const { return std::ssize(impl_().children); }

}  // namespace taper::nn

taper::TensorList taper::func::functional_call(const nn::Module& module, const TensorDict& tensors,
                                               const TensorList& inputs) {
  const detail::ScopedSubstitution substitution(module, tensors);
  return module.call({inputs.begin(), inputs.end()});
}
