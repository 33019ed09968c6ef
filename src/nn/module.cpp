#include "nn/module.h"

#include <taper/ops.h>

#include <set>

#include "autograd/tape.h"
#include "formats/tensors/state_dict.h"

namespace taper::detail {
namespace {

using Role = ModuleState::Role;
using nn::Module;

TensorList flattened(const Values& values) {
  TensorList tensors;
  for (const Value& value : values) {
    if (value.is<TensorList>())
      tensors.insert(tensors.end(), value.get<TensorList>().begin(), value.get<TensorList>().end());
    else
      tensors.push_back(value.as<Tensor>());
  }
  return tensors;
}

std::vector<Argument> boxed(const std::vector<nn::Argument>& arguments) {
  std::vector<Argument> result;
  for (const nn::Argument& argument : arguments) {
    const auto box = []<class T>(const T& value) {
      if constexpr (std::is_same_v<T, std::monostate>)
        return Value();
      else if constexpr (std::is_same_v<T, std::string>)
        return Value(std::string_view(value));
      else
        return Value(value);
    };
    result.push_back({argument.name, std::visit(box, argument.value)});
  }
  return result;
}

// Calls body(module, prefix) for the module and then for all inside it.
void walk(const Module& module, FunctionRef<void(const Module&, const std::string&)> body,
          const std::string& prefix = "") {
  body(module, prefix);
  for (const auto& [name, child] : module.state_().children) walk(child, body, prefix + name + ".");
}

TensorDict collect(const Module& root, std::initializer_list<Role> roles,
                   TensorDict (Program::*of_program)() const, bool distinct) {
  TensorDict found;
  std::set<const TensorImpl*> seen;
  walk(root, [&](const Module& module, const std::string& prefix) {
    const auto add = [&](const std::string& name, const Tensor& t) {
      if (t.defined() && (!distinct || seen.insert(&t.impl_()).second)) found[prefix + name] = t;
    };
    for (const Role role : {Role::parameter, Role::buffer}) {
      for (const auto& slot : module.state_().slots) {
        if ((slot.role == Role::parameter) == (role == Role::parameter) &&
            std::ranges::count(roles, slot.role) > 0)
          add(slot.name, slot.tensor);
      }
    }
    if (const std::optional<Program>& program = module.state_().program) {
      for (const auto& [name, t] : (*program.*of_program)()) add(name, t);
    }
  });
  return found;
}

Module copy_of(const Module& module, std::map<const TensorImpl*, Tensor>& copies) {
  Module copy;
  ModuleState& state = copy.state_() = module.state_();
  check(!state.program, "a module that holds a program cannot be cloned. Load the program again");
  for (ModuleState::Slot& slot : state.slots) {
    if (!slot.tensor.defined()) continue;
    Tensor& own = copies[&slot.tensor.impl_()];
    if (!own.defined()) own = slot.tensor.detach().clone().requires_grad_(slot.tensor.requires_grad());
    own.impl_().is_parameter = slot.tensor.impl_().is_parameter;
    slot.tensor = own;
  }
  for (auto& [name, child] : state.children) child = copy_of(child, copies);
  return copy;
}

void check_name(const std::string& name) {
  check(!name.empty() && name.find('.') == std::string::npos,
        "'{}' is empty or has a dot, and so cannot name a part of a module", name);
}

void stack_layers(const Module& stack, const Module& layer, int64_t count,
                  const std::optional<Module>& norm) {
  const nn::Sequential layers;
  for (int64_t i = 0; i < count; ++i) layers.append(layer.clone());
  stack.add_module("layers", layers);
  if (norm) stack.add_module("norm", *norm);
}

}  // namespace

const LayerKind& find_layer(std::string_view name) {
  for (const std::span<const LayerKind> table : {basic_layers(), sequence_layers()}) {
    if (const auto found = std::ranges::find(table, name, &LayerKind::name); found != table.end())
      return *found;
  }
  fail("there is no layer {}", name);
}

void ModuleState::build(const LayerKind& layer, std::span<const Argument> arguments) {
  const Eagerly eagerly;
  kind = &layer;
  settings = Settings(
      layer.name, format("{}{}device=None dtype=None", layer.signature, layer.signature.empty() ? "" : " "),
      arguments);
  about(layer.name, [&] {
    const Value& named = settings["device"];
    const Device device = named.is_none() ? Device() : Device(named.get<std::string>());
    check(!device.is_meta(), "a layer cannot be made on the meta device");
    const DispatchGuard where(dispatch_state().on_device(named.is_none() ? dispatch_state().device : device));
    if (layer.build) layer.build(*this);
    if (layer.reset) layer.reset(*this);
  });
  std::erase_if(settings.items,
                [](const auto& item) { return item.first == "device" || item.first == "dtype"; });
}

Values ModuleState::call(const Values& inputs) {
  if (override) return override(inputs);
  std::vector<Argument> arguments;
  for (const Value& input : inputs) arguments.push_back({"", input});
  return run(arguments);
}

Values ModuleState::run(std::span<const Argument> inputs) {
  if (program) {
    TensorList tensors;
    for (const Argument& input : inputs) tensors.push_back(input.value.as<Tensor>());
    const TensorList results =
        substitutes.empty() ? (*program)(tensors) : func::functional_call(*program, substitutes, tensors);
    return {results.begin(), results.end()};
  }
  check(kind != nullptr, "the module has no forward. Give it one with set_forward()");
  const Settings given(kind->name, kind->inputs, inputs);
  if (kind->forward) return kind->forward(*this, given);
  Values values;
  for (const auto& item : given.items) values.push_back(item.second);
  return run_operator(kind->op, values);
}

Values ModuleState::run_operator(std::string_view name, const Values& inputs) const {
  // With `inplace`, an operator has an underscore.
  const Value* inplace = settings.find("inplace");
  const Op* writing = inplace && inplace->as<bool>() ? find_op(format("{}_", name)) : nullptr;
  const Op* found = writing ? writing : find_op(name);
  check(found != nullptr, "this build of Taper leaves out {}", name);
  const Op& op = *found;
  std::vector<Argument> arguments;
  for (const Value& input : inputs) arguments.push_back({"", input});
  for (const Parameter& p : op.parameters.subspan(inputs.size())) {
    const auto slot = std::ranges::find(slots, p.name, &Slot::name);
    const Value* setting = settings.find(p.name);
    if (slot != slots.end()) {
      arguments.push_back({p.name, slot->tensor});
    } else if (p.name == "train") {
      arguments.push_back({p.name, training});
    } else if (p.name == "reduction") {
      constexpr std::array<std::string_view, 3> kReductions{"none", "mean", "sum"};
      const auto code = std::ranges::find(kReductions, setting->get<std::string>()) - kReductions.begin();
      check(code < 3, "the reduction must be 'none', 'mean' or 'sum', not {}", *setting);
      arguments.push_back({p.name, code});
    } else if (setting && (!setting->is_none() || p.optional)) {
      arguments.push_back({p.name, *setting});
    }
  }
  Values results;
  detail::call(op, bind_arguments(op, arguments), results);
  return results;
}

ModuleState::Slot* ModuleState::find_slot(std::string_view name) {
  const auto found = std::ranges::find(slots, name, &Slot::name);
  return found == slots.end() ? nullptr : &*found;
}

void ModuleState::put(const std::string& name, const Tensor& tensor, Role role) {
  check_name(name);
  if (Slot* slot = find_slot(name)) return void(*slot = {name, tensor, role});
  remove(name);
  slots.push_back({name, tensor, role});
}

void ModuleState::put_child(const std::string& name, const Module& child) {
  check_name(name);
  walk(child, [&](const Module& inner, const std::string&) {
    check(&inner.state_() != this, "a module cannot be a part of itself");
  });
  const auto found = std::ranges::find(children, name, &std::pair<std::string, Module>::first);
  if (found != children.end()) return void(found->second = child);
  remove(name);
  children.emplace_back(name, child);
}

void ModuleState::remove(std::string_view name) {
  std::erase_if(slots, [&](const Slot& slot) { return slot.name == name; });
  std::erase_if(children, [&](const auto& child) { return child.first == name; });
}

void ModuleState::add_parameter(const std::string& name, const Shape& shape, bool present) {
  const Tensor t =
      present ? empty(shape, settings["dtype"].maybe<std::optional<DType>>()).requires_grad_() : Tensor();
  if (present) t.impl_().is_parameter = true;
  put(name, t, Role::parameter);
}

void ModuleState::add_layer(const std::string& name, std::string_view layer,
                            const std::vector<Argument>& arguments) {
  std::vector<Argument> all = arguments;
  all.push_back({"dtype", settings["dtype"]});
  const Module module;
  module.state_().build(find_layer(layer), all);
  put_child(name, module);
}

ModuleState* ModuleState::find_child(std::string_view name) const {
  const auto found = std::ranges::find(children, name, &std::pair<std::string, Module>::first);
  return found == children.end() ? nullptr : &found->second.state_();
}

ModuleState& ModuleState::child(std::string_view name) const {
  check(find_child(name) != nullptr, "the module has no child '{}'", name);
  return *find_child(name);
}

std::vector<Substitution> substitute_tensors(const Module& module, const TensorDict& tensors,
                                             bool tie_weights) {
  TensorDict all = module.named_parameters(false);
  for (const auto& [name, t] : module.named_buffers(false)) all[name] = t;
  std::map<const TensorImpl*, Tensor> by_original;
  for (const auto& [name, t] : tensors) {
    check(all.contains(name), "there is no parameter or buffer '{}'", name);
    const Tensor& other = by_original.try_emplace(&all.at(name).impl_(), t).first->second;
    check(!tie_weights || is_same(other, t), "'{}' is tied to a weight that was given another value", name);
  }
  std::vector<Substitution> done;
  std::vector<Tensor> values;
  walk(module, [&](const Module& part, const std::string& prefix) {
    const auto consider = [&](const std::string& name, const Tensor& original, bool is_slot) {
      const auto tied =
          original.defined() && tie_weights ? by_original.find(&original.impl_()) : by_original.end();
      if (tied == by_original.end() && !tensors.contains(prefix + name)) return;
      values.push_back(tied != by_original.end() ? tied->second : tensors.at(prefix + name));
      done.push_back({part, name, is_slot ? original : Tensor()});
    };
    for (const ModuleState::Slot& slot : part.state_().slots) consider(slot.name, slot.tensor, true);
    if (const std::optional<Program>& program = part.state_().program) {
      for (const TensorDict& weights : {program->named_parameters(), program->named_buffers()}) {
        for (const auto& [name, t] : weights) consider(name, t, false);
      }
    }
  });
  for (size_t i = 0; i < done.size(); ++i) {
    ModuleState& state = done[i].module.state_();
    (state.program ? state.substitutes[done[i].name] : state.find_slot(done[i].name)->tensor) = values[i];
  }
  return done;
}

void restore_tensors(const std::vector<Substitution>& substitutions) {
  for (const auto& [module, name, original] : substitutions) {
    module.state_().substitutes = {};
    if (ModuleState::Slot* slot = module.state_().find_slot(name)) slot->tensor = original;
  }
}

}  // namespace taper::detail

namespace taper::nn {

using namespace detail;

Module::Module() : shared_(std::make_shared<ModuleState>()) {}

Module::Module(const Program& program) : Module() { shared_->program = program; }

Module::Module(std::function<Tensor(const Tensor&)> forward) : Module() {
  set_forward(
      [forward = std::move(forward)](const TensorList& inputs) { return TensorList{forward(inputs.at(0))}; });
}

Module::Module(std::string_view kind, const std::vector<nn::Argument>& arguments) : Module() {
  shared_->build(find_layer(kind), boxed(arguments));
}

TensorList Module::call(const std::vector<nn::Argument>& arguments) const {
  const std::vector<detail::Argument> given = boxed(arguments);
  if (!shared_->override) return flattened(shared_->run(given));
  Values inputs;
  for (const auto& [name, value] : given) {
    check(name.empty(), "a module's own forward takes no named arguments");
    inputs.push_back(value);
  }
  return flattened(shared_->override(inputs));
}

void Module::set_forward(std::function<TensorList(const TensorList&)> forward) const {
  shared_->override = [forward = std::move(forward)](const Values& inputs) {
    const TensorList results = forward(flattened(inputs));
    return Values(results.begin(), results.end());
  };
}

Tensor Module::register_parameter(const std::string& name, const Tensor& tensor) const {
  if (tensor.defined()) {
    check(tensor.is_leaf(), "parameter '{}' must be a leaf. Detach it first", name);
    if (!std::exchange(tensor.impl_().is_parameter, true))
      tensor.requires_grad_(!is_integral(tensor.dtype()));
  }
  shared_->put(name, tensor, Role::parameter);
  return tensor;
}

Tensor Module::register_buffer(const std::string& name, const Tensor& tensor, bool persistent) const {
  shared_->put(name, tensor, persistent ? Role::buffer : Role::transient_buffer);
  return tensor;
}

void Module::add_module(const std::string& name, const Module& module) const {
  shared_->put_child(name, module);
}

Module Module::get_submodule(std::string_view name) const {
  std::optional<Module> found;
  walk(*this, [&](const Module& module, const std::string& prefix) {
    if (prefix == (name.empty() ? "" : format("{}.", name))) found = module;
  });
  check(found.has_value(), "there is no submodule '{}'", name);
  return *found;
}

TensorList Module::parameters() const {
  TensorList tensors;
  for (const auto& [name, tensor] : named_parameters()) tensors.push_back(tensor);
  return tensors;
}

TensorDict Module::named_parameters(bool remove_duplicate) const {
  return collect(*this, {Role::parameter}, &Program::named_parameters, remove_duplicate);
}

TensorDict Module::named_buffers(bool remove_duplicate) const {
  return collect(*this, {Role::buffer, Role::transient_buffer}, &Program::named_buffers, remove_duplicate);
}

TensorDict Module::state_dict() const {
  const Eagerly eagerly;
  TensorDict state;
  for (const auto& [name, t] : collect(*this, {Role::parameter, Role::buffer}, &Program::state_dict, false))
    state[name] = bare(t);
  return state;
}

void Module::load_state_dict(const TensorDict& state, bool strict) const {
  copy_state_dict(state_dict(), state, strict);
}

const Module& Module::train(bool mode) const {
  walk(*this, [&](const Module& module, const std::string&) {
    if (module.shared_->program) module.shared_->program->train(mode);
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
  return copy_of(*this, copies);
}

Sequential::Sequential(const std::vector<Module>& modules) : Module("Sequential", {}) {
  for (const Module& module : modules) append(module);
}

void Sequential::append(const Module& module) const { add_module(std::to_string(size()), module); }

Module Sequential::operator[](int64_t index) const {
  check_index(index >= -size() && index < size(), "index {} is out of range for {} modules", index, size());
  return state_().children[index < 0 ? index + size() : index].second;
}

int64_t Sequential::size() const { return std::ssize(state_().children); }

TransformerEncoder::TransformerEncoder(const Module& layer, int64_t num_layers,
                                       const std::optional<Module>& norm)
    : Module("TransformerEncoder", {num_layers}) {
  stack_layers(*this, layer, num_layers, norm);
}

TransformerDecoder::TransformerDecoder(const Module& layer, int64_t num_layers,
                                       const std::optional<Module>& norm)
    : Module("TransformerDecoder", {num_layers}) {
  stack_layers(*this, layer, num_layers, norm);
}

}  // namespace taper::nn

taper::TensorList taper::func::functional_call(const nn::Module& module, const TensorDict& tensors,
                                               const TensorList& inputs) {
  struct Restorer {
    ~Restorer() { detail::restore_tensors(done); }
    std::vector<detail::Substitution> done;
  };
  const Restorer restorer{detail::substitute_tensors(module, tensors, true)};
  return module.call({inputs.begin(), inputs.end()});
}
