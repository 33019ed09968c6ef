// The library's layers, for taper.nn. A Python module holds its own settings, tensors and children, and is
// read afresh on each call, so whatever a script has done to it counts.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "formats/state_dict.h"
#include "nn/module.h"

namespace taper::python {
namespace {

using Role = ModuleState::Role;

std::vector<Argument> arguments_of(const nb::tuple& args, const nb::dict& kwargs) {
  std::vector<Argument> arguments;
  for (const nb::handle arg : args) arguments.push_back({"", to_value(arg)});
  for (const auto [name, arg] : kwargs)
    arguments.push_back({nb::cast<std::string_view>(name), to_value(arg)});
  return arguments;
}

// The kind, the settings, the parameters, the buffers, and the same of each child.
nb::tuple describe(const ModuleState& state) {
  std::array<nb::dict, 4> parts;
  for (const auto& [name, value] : state.settings.items) parts[0][to_str(name)] = to_python(value);
  for (const auto& [name, t, role] : state.slots) parts[role == Role::parameter ? 1 : 2][to_str(name)] = t;
  for (const auto& [name, child] : state.children) parts[3][to_str(name)] = describe(child.state_());
  return nb::make_tuple(state.kind->name, parts[0], parts[1], parts[2], parts[3]);
}

ModuleState& add_callable(ModuleState& parent, const std::string& name, nb::handle function) {
  ModuleState& child = parent.children.emplace_back(name, nn::Module()).second.state_();
  child.override = [held = hold(function)](const Values& inputs) {
    const nb::gil_scoped_acquire locked;
    nb::list args;
    for (const Value& input : inputs) args.append(to_python(input));
    const nb::object result = nb::handle(held.get())(*args);
    return Values{to_value(PyTuple_Check(result.ptr()) ? nb::object(result[0]) : result)};
  };
  return child;
}

// Reads the tensors, and the children down to that depth.
void read_parts(ModuleState& state, nb::handle module, int depth) {
  for (const auto& [group, role] : {std::pair("_parameters", Role::parameter), {"_buffers", Role::buffer}}) {
    for (const auto [name, t] : nb::cast<nb::dict>(module.attr(group)))
      state.slots.push_back({nb::cast<std::string>(name), nb::cast<Tensor>(t), role});
  }
  for (const auto [name, child] : nb::cast<nb::dict>(module.attr("_modules"))) {
    if (depth > 0 && !child.is_none())
      read_parts(add_callable(state, nb::cast<std::string>(name), child), child, depth - 1);
  }
}

ModuleState read_layer(nb::handle module, int depth) {
  ModuleState state;
  state.kind = &find_layer(nb::cast<std::string_view>(module.attr("_kind")));
  state.training = nb::cast<bool>(nb::bool_(module.attr("training")));
  read_parts(state, module, depth);
  for (const nb::handle key : module.attr("_settings")) {
    const auto name = nb::cast<std::string>(key);
    const nb::object value = module.attr(key);
    if (state.find_child(name)) continue;
    if (PyCallable_Check(value.ptr()))
      add_callable(state, name, value);
    else
      state.settings.items.emplace_back(name, about(name, [&] { return to_value(value); }));
  }
  // A tensor may have been replaced by a plain attribute or a property.
  for (const nb::handle key : module.attr("_slots")) {
    if (const auto name = nb::cast<std::string>(key); !state.find_slot(name))
      state.slots.push_back({name, to_value(module.attr(key)).as<Tensor>(), Role::buffer});
  }
  return state;
}

nb::object run_layer(nb::handle module, const nb::tuple& args, const nb::dict& kwargs) {
  ModuleState state = read_layer(module, 2);
  const std::vector<Argument> arguments = arguments_of(args, kwargs);
  const Values results = maybe_interruptibly(true, [&] { return state.run(arguments); });
  if (results.size() == 2 && results[1].is<TensorList>())  // An LSTM's state.
    return nb::make_tuple(to_python(results[0]), nb::tuple(to_python(results[1])));
  return to_python(results);
}

void bind_initializers(nb::module_ module) {
  using namespace nb::literals;
  using namespace nn::init;
  const auto generator = "generator"_a = nb::none();
  module.def("calculate_gain", calculate_gain, "nonlinearity"_a, "param"_a = nb::none());
  module.def("constant_", constant_, "tensor"_a, "val"_a);
  module.def("uniform_", nn::init::uniform_, "tensor"_a, "a"_a = 0.0, "b"_a = 1.0, generator);
  module.def("normal_", nn::init::normal_, "tensor"_a, "mean"_a = 0.0, "std"_a = 1.0, generator);
  module.def("trunc_normal_", trunc_normal_, "tensor"_a, "mean"_a = 0.0, "std"_a = 1.0, "a"_a = -2.0,
             "b"_a = 2.0, generator);
  for (const auto& [name, function] : {std::pair("xavier_uniform_", &xavier_uniform_),
                                       {"xavier_normal_", xavier_normal_},
                                       {"orthogonal_", orthogonal_}})
    module.def(name, function, "tensor"_a, "gain"_a = 1.0, generator);
  for (const auto& [name, function] :
       {std::pair("kaiming_uniform_", &kaiming_uniform_), {"kaiming_normal_", kaiming_normal_}})
    module.def(name, function, "tensor"_a, "a"_a = 0.0, "mode"_a = "fan_in", "nonlinearity"_a = "leaky_relu",
               generator);
}

}  // namespace

void bind_layers(nb::module_& module) {
  const nb::dict signatures;
  for (const std::span<const LayerKind> table : {basic_layers(), sequence_layers()}) {
    for (const LayerKind& kind : table)
      signatures[to_str(kind.name)] = nb::make_tuple(kind.signature, kind.inputs, kind.reset != nullptr);
  }
  module.attr("_layers") = signatures;
  module.def("_build_layer", [](std::string_view kind, const nb::tuple& args, const nb::dict& kwargs) {
    ModuleState state;
    state.build(find_layer(kind), arguments_of(args, kwargs));
    return describe(state);
  });
  module.def("_reset_layer", [](nb::handle layer) {
    if (ModuleState state = read_layer(layer, 64); state.kind->reset) state.kind->reset(state);
  });
  module.def("_run_layer", run_layer);
  module.def("_copy_state_dict", [](nb::handle own, nb::handle state, bool strict) {
    copy_state_dict(from_mapping(own), from_mapping(state), strict);
  });
  bind_initializers(module.def_submodule("_init"));
}

}  // namespace taper::python
