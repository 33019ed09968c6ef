// Binds optimizer steps, learning rate schedules and loss scaling, for taper.optim and taper.amp.
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "bindings.h"
#include "nn/loss_scaling.h"
#include "nn/optimizers/lbfgs.h"
#include "nn/optimizers/options.h"
#include "nn/optimizers/steps.h"

namespace taper::python {
namespace {

// Returns a null handle if the dict lacks the key, which must be a literal. Making a Python string for each
// lookup would take a tenth of a small model's step, so the strings are kept. The GIL guards them.
nb::handle entry_of(const nb::dict& dict, const char* key) {
  static std::unordered_map<const char*, PyObject*> strings;
  PyObject*& string = strings[key];
  if (!string) string = PyUnicode_InternFromString(key);
  if (!string) throw nb::python_error();
  return PyDict_GetItem(dict.ptr(), string);
}

// Reads and checks the options of a parameter group. An option that the group lacks keeps its default.
optim::Options options_of(const nb::dict& group, Method method) {
  optim::Options options;
  for_options(options, method, [&]<class T>(const char* name, T& option) {
    const nb::handle given = entry_of(group, name);
    if (given.is_valid() && !nb::try_cast(given, option))
      fail_type("the option '{}' cannot be {}", name, nb::repr(given).c_str());
  });
  check_options(options, method);
  return options;
}

// `number` is one that _optimizer_method() gave.
Method numbered_method(int number) {
  check(number >= 0 && number <= static_cast<int>(Method::lbfgs), "no optimizer has the number {}", number);
  return static_cast<Method>(number);
}

// Python's Adam is AdamW in a group that says so.
Method method_of(const nb::dict& group, int number) {
  const Method method = numbered_method(number);
  if (method != Method::adam) return method;
  const nb::handle decouples = entry_of(group, "decoupled_weight_decay");
  return decouples.is_valid() && nb::bool_(decouples) ? Method::adamw : method;
}

// Updates the parameters of one group. `state` is a defaultdict from each parameter to a dict of its state.
void step_group(const nb::dict& group, nb::handle state, int method_number) {
  const nb::list params{nb::object{group["params"]}};
  // A parameter's entries are read one after another, so its dict is looked up once.
  size_t latest = params.size();
  nb::dict entries;
  const auto get = [&](size_t i, const char* key) {
    if (std::exchange(latest, i) != i) entries = nb::cast<nb::dict>(state[params[i]]);
    const nb::handle found = entry_of(entries, key);
    return found.is_valid() ? to_value(found).as<Tensor>() : Tensor();
  };
  const auto set = [&](size_t i, const char* key, const Tensor& t) { state[params[i]][key] = t; };
  const Method method = method_of(group, method_number);
  // Preparing reads and creates the Python state, and needs the GIL. The update itself does not.
  const auto update =
      prepare_step(method, nb::cast<TensorList>(params), options_of(group, method), {get, set});
  maybe_unlocked(true, update);
}

// `entries` is the state as PyTorch keeps it, in which a number may be a tensor. `closure` returns a float.
void step_by_lbfgs(const nb::dict& group, nb::dict entries, nb::handle closure) {
  LbfgsState state;
  state.for_fields([&]<class T>(const char* name, T& field) {
    if (entries.contains(name) && !entries[name].is_none() && !nb::try_cast(entries[name], field))
      fail_type("the state '{}' of LBFGS cannot be {}", name, nb::repr(entries[name]).c_str());
  });
  const auto params = nb::cast<TensorList>(group["params"]);
  const optim::Options options = options_of(group, Method::lbfgs);
  step_lbfgs(params, options, state, [&] { return nb::cast<double>(call_python(closure)); });
  state.for_fields([&](const char* name, const auto& field) { entries[name] = nb::cast(field); });
}

void bind_schedules(nb::module_ module) {
  using namespace optim::lr_scheduler;
  module.def("step", step).def("multi_step", multi_step).def("exponential", exponential);
  module.def("constant", constant).def("linear", optim::lr_scheduler::linear).def("polynomial", polynomial);
  module.def("cosine_annealing", cosine_annealing).def("one_cycle", one_cycle).def("rate", scheduled_rate);
  module.def("along_cosine", along_cosine).def("place_in_cycle", place_in_cycle);
  module.def("place_in_triangle", place_in_triangle);
  module.def("is_better", [](double metric, double best, bool maximize, double threshold, bool relative) {
    Plateau plateau{.maximize = maximize, .threshold = threshold, .relative = relative};
    if (best != (maximize ? -INFINITY : INFINITY)) plateau.best = best;
    return improves(plateau, metric);
  });
  // Advances ReduceLROnPlateau by one epoch. Returns whether to reduce the rates now, and the new values of
  // num_bad_epochs and cooldown_counter.
  module.def(
      "count_epoch", [](bool is_better, int64_t patience, int64_t cooldown, int64_t bad, int64_t waiting) {
        Plateau plateau{
          .patience = patience, .cooldown = cooldown, .num_bad_epochs = bad, .cooldown_counter = waiting};
        const bool is_due = count_epoch(plateau, is_better);
        return nb::make_tuple(is_due, plateau.num_bad_epochs, plateau.cooldown_counter);
      });
}

}  // namespace

void bind_optimizers(nb::module_& module) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  module.def("_optimizer_method",
             [](const std::string& name) { return static_cast<int>(method_named(name)); });
  module.def("_check_group", [](const nb::dict& group, int method_number) {
    const Method method = method_of(group, method_number);
    options_of(group, method);
    for (const Tensor& param : nb::cast<TensorList>(group["params"])) check_parameter(method, param);
  });
  // A state that a subclass has added is like its parameter, whatever its key.
  module.def("_empty_state", [](int method_number, const std::string& key, const Tensor& param) {
    const bool is_own = std::ranges::count(state_keys(numbered_method(method_number)), key) > 0;
    return is_own || key == "step" ? empty_state(key, param) : empty_like(param);
  });
  module.def("_step_lbfgs", step_by_lbfgs);
  module.def("_update_averages", optim::swa_utils::update_averages, unlocked);
  module.def("_step_group", step_group);
  module.def("_drop_gradients", [](const TensorList& params) {
    for (const Tensor& t : params) t.set_grad({});
  });
  module.def("_clip_grad_norm", nn::utils::clip_grad_norm_, unlocked);
  module.def("_clip_grad_value", nn::utils::clip_grad_value_, unlocked);
  module.def("_unscale_gradients", unscale_gradients, unlocked);
  module.def("_update_loss_scale", [](bool overflowed, float scale, double growth_factor,
                                      double backoff_factor, int64_t growth_interval, int64_t steps) {
    LossScale state{scale, growth_factor, backoff_factor, growth_interval, steps};
    state.update(overflowed);
    return std::pair(state.scale, state.steps_without_overflow);
  });
  bind_schedules(module.def_submodule("_schedules"));
}

}  // namespace taper::python
