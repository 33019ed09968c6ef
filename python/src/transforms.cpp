// Binds the function transforms, for taper.func and taper.autograd.forward_ad. Python flattens its
// containers, so all functions here take and return lists of tensors.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "transforms/custom_functions.h"
#include "transforms/forward.h"
#include "transforms/gradcheck.h"
#include "transforms/vmap.h"

namespace taper::python {
namespace {

using Dims = std::vector<std::optional<int64_t>>;
using func::Randomness;

// Calls Python from code that may have released the GIL.
template <class Result, class... Arguments>
Result call_back(nb::handle function, const Arguments&... arguments) {
  const nb::gil_scoped_acquire locked;
  return nb::cast<Result>(call_python(function, arguments...));
}

// The result must not outlive the caller's reference to the function.
TensorFunction borrowed_function(nb::handle function) {
  return [function](const TensorList& inputs) { return call_back<TensorList>(function, inputs); };
}

TensorList run_transformed(const TensorFunction& function, const TensorList& inputs) {
  return maybe_interruptibly(true, [&] { return function(inputs); });
}

// `function` returns the outputs and their out_dims.
TensorList run_vmap(nb::handle function, const TensorList& inputs, const Dims& in_dims, Randomness randomness,
                    std::optional<int64_t> chunk_size) {
  try {
    batch_size_of(inputs, in_dims);
  } catch (const Error& error) {
    throw nb::value_error(error.what());  // As in PyTorch.
  }
  func::VmapOptions options{in_dims, {}, randomness, chunk_size};
  const auto mapped = [&](const TensorList& examples) {
    TensorList outputs;
    std::tie(outputs, options.out_dims) = call_back<std::pair<TensorList, Dims>>(function, examples);
    return outputs;
  };
  return maybe_interruptibly(true, [&] { return map_over(mapped, inputs, options); });
}

nb::tuple run_linearization(func::Linearization (*transform)(const TensorFunction&, const TensorList&),
                            nb::handle function, const TensorList& primals) {
  const func::Linearization made =
      maybe_interruptibly(true, [&] { return transform(borrowed_function(function), primals); });
  return nb::make_tuple(made.outputs, nb::cpp_function([product = made.product](const TensorList& vectors) {
                          return run_transformed(product, vectors);
                        }));
}

// A tensor that a transformed function handed out on the side. Under jacfwd, any example of it will do.
Tensor settled_example(const Tensor& t) {
  const auto* link = is_wrapper(t) ? static_cast<const Link*>(wrapper_link(t).get()) : nullptr;
  if (!link || !link->owner->has_ended()) return t;
  const Tensor inner = unwrapped(t, false);
  return settled_example(dynamic_cast<const Vmap*>(link->owner.get()) ? inner[0] : inner);
}

// Converts what taper.autograd's _describe() returns.
CustomFunction::Context context_from(nb::handle described) {
  auto [saved, for_forward, dirty, non_differentiable, materializes, backward, jvp] =
      nb::cast<std::tuple<TensorList, TensorList, TensorList, TensorList, bool, nb::object, nb::object>>(
          described);
  const auto rule = [](nb::handle function) -> CustomFunction::Rule {
    if (function.is_none()) return {};
    return [held = hold(function)](const TensorList& tensors, const TensorList& vectors) {
      return call_back<TensorList>(held.get(), tensors, vectors);
    };
  };
  return {saved, for_forward, dirty, non_differentiable, materializes, rule(backward), rule(jvp)};
}

// `setup` is None for a function whose `forward` returns its outputs and its context. `vmap` is a rule, or
// says whether to generate one.
TensorList apply_in_transform(const std::string& name, nb::handle forward, nb::handle setup, nb::handle vmap,
                              const TensorList& inputs) {
  using Batching = CustomFunction::Batching;
  if (setup.is_none()) {
    const auto run = [&](const TensorList& given) {
      const auto both = nb::cast<nb::tuple>(call_python(forward, given));
      return std::pair(nb::cast<TensorList>(both[0]), context_from(both[1]));
    };
    return apply_with_context(name, run, Batching::refused, inputs);
  }
  CustomFunction function{name, borrowed_function(forward),
                          [&](const TensorList& given, const TensorList& outputs) {
                            return context_from(call_python(setup, given, outputs));
                          }};
  if (vmap.is(Py_True)) {
    function.batching = Batching::generated;
  } else if (!vmap.is(Py_False)) {
    function.batching = Batching::by_rule;
    function.vmap = [&](int64_t size, Randomness randomness, const std::vector<bool>& is_batch,
                        const TensorList& given) {
      return call_back<CustomFunction::Mapped>(vmap, size, randomness, is_batch, given);
    };
  }
  return apply_custom(function, inputs);
}

// The latest dual_level block of this thread. It is kept after its end, in case a guard puts it back.
std::shared_ptr<ForwardMode>& dual_level() {
  static thread_local std::shared_ptr<ForwardMode> level;
  return level;
}

ForwardMode* innermost_forward_mode() {
  for (Transform* t = dispatch_state().transform; t; t = t->outer()) {
    if (auto* forward = dynamic_cast<ForwardMode*>(t); forward && !forward->has_ended()) return forward;
  }
  return nullptr;
}

void bind_forward_ad(nb::module_& module) {
  module.def("_enter_dual_level", [] {
    check(!innermost_forward_mode(), "dual_level blocks cannot be nested. Use func.jvp to nest forward mode");
    std::shared_ptr<ForwardMode>& level = dual_level();
    if (level && dispatch_state().transform == level.get()) level->end();
    level = std::make_shared<ForwardMode>(/*is_block=*/true);
    level->begin();
  });
  module.def("_exit_dual_level", [] {
    check(dual_level() && dispatch_state().transform == dual_level().get(),
          "there is no dual level to exit here. Exit it where it was entered");
    dual_level()->end();
  });
  module.def("_make_dual", [](const Tensor& primal, const Tensor& tangent) {
    ForwardMode* forward = innermost_forward_mode();
    check(forward != nullptr, "make_dual must be called inside `with dual_level():`");
    check(forward == dispatch_state().transform,
          "make_dual cannot be called inside a transform that began after the dual level. Use func.jvp");
    return forward->make_dual(primal, tangent);
  });
  module.def("_unpack_dual", [](const Tensor& t) {
    ForwardMode* forward = innermost_forward_mode();
    if (!forward) return std::pair(t, Tensor());
    check(forward == dispatch_state().transform,
          "unpack_dual cannot be called inside a transform that began after the dual level. Use func.jvp");
    return std::pair(forward->primal_of(t), forward->tangent_of(t));
  });
}

}  // namespace

void bind_transforms(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Randomness>(module, "_Randomness")
      .value("error", Randomness::error)
      .value("same", Randomness::same)
      .value("different", Randomness::different);
  module.def("_vmap", run_vmap, "function"_a, "inputs"_a, "in_dims"_a, "randomness"_a, "chunk_size"_a.none());
  module.def("_grad_and_value", [](nb::handle function, const TensorList& inputs) {
    return run_transformed(func::grad_and_value(borrowed_function(function)), inputs);
  });
  module.def("_vjp", [](nb::handle function, const TensorList& primals) {
    return run_linearization(func::vjp, function, primals);
  });
  module.def("_linearize", [](nb::handle function, const TensorList& primals) {
    return run_linearization(func::linearize, function, primals);
  });
  module.def("_jvp",
             [](nb::handle function, const TensorList& primals, const TensorList& tangents, bool strict) {
               const func::Duals duals = maybe_interruptibly(
                   true, [&] { return func::jvp(borrowed_function(function), primals, tangents, strict); });
               return std::pair(duals.primals, duals.tangents);
             });
  module.def(
      "_jacrev",
      [](nb::handle function, const TensorList& inputs, std::optional<int64_t> chunk_size) {
        return run_transformed(func::jacrev(borrowed_function(function), chunk_size), inputs);
      },
      "function"_a, "inputs"_a, "chunk_size"_a.none());
  module.def("_jacfwd", [](nb::handle function, const TensorList& inputs, Randomness randomness) {
    return run_transformed(func::jacfwd(borrowed_function(function), randomness), inputs);
  });
  module.def("_functionalize", [](nb::handle function, const TensorList& inputs, bool removes_views) {
    return run_transformed(func::functionalize(borrowed_function(function), removes_views), inputs);
  });
  module.def("_check_jacobian", [](nb::handle function, const TensorList& inputs, double eps, double atol,
                                   double rtol, bool is_forward, bool is_batched) {
    check_transformed_jacobian(borrowed_function(function), inputs, {eps, atol, rtol}, is_forward,
                               is_batched);
  });
  module.def("_settled", settled_example);
  module.def("_unwrapped", unwrapped);
  module.def("_is_transforming", [] { return dispatch_state().transform != nullptr; });
  module.def("_apply_in_transform", apply_in_transform, "name"_a, "forward"_a, "setup"_a.none(), "vmap"_a,
             "inputs"_a);
  bind_forward_ad(module);
}

}  // namespace taper::python
