// Binds autograd and the lazy compiler, for taper.autograd, taper.compile and the gradient members of Tensor.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "autograd/tape.h"
#include "bindings.h"
#include "compiler/lazy.h"

namespace taper::python {
namespace {

using namespace nb::literals;

// Wraps a Python callable that takes and returns a list of tensors. Any thread may call the result.
TensorFunction wrap_tensor_function(nb::handle function) {
  return [held = hold(function)](const TensorList& inputs) {
    const nb::gil_scoped_acquire locked;
    return nb::cast<TensorList>(call_python(held.get(), inputs));
  };
}

// Runs a custom autograd function. The Python side has its own `ctx` object, so `forward` returns the outputs
// followed by what the user's code told that object.
TensorList apply_function(const std::string& name, nb::handle forward, nb::handle backward,
                          const TensorList& inputs) {
  const auto run_forward = [&](const autograd::FunctionContext& context, const TensorList&) {
    auto [outputs, saved, dirty, non_differentiable, materialize_grads] =
        nb::cast<std::tuple<TensorList, TensorList, TensorList, TensorList, bool>>(call_python(forward));
    context.save_for_backward(saved);
    context.mark_dirty(dirty);
    context.mark_non_differentiable(non_differentiable);
    context.set_materialize_grads(materialize_grads);
    return outputs;
  };
  const auto run_backward = [held = hold(backward)](const autograd::FunctionContext& context,
                                                    const TensorList& grads) {
    const TensorList saved = context.saved_tensors();
    const nb::gil_scoped_acquire locked;
    return nb::cast<TensorList>(call_python(held.get(), saved, grads));
  };
  return autograd::Function{name, run_forward, run_backward}(inputs);
}

// A gradient hook that calls Python. It is a named type so that visit_hooks can find the callable inside it.
struct PythonHook {
  Tensor operator()(const Tensor& grad) const {
    const nb::gil_scoped_acquire locked;
    const nb::object result = call_python(function.get(), grad);
    if (!result.is_none() && !tensor_in(result))
      fail_type("a hook must return a tensor or None, not a {}", class_of(result));
    return nb::cast<Tensor>(result);
  }

  std::shared_ptr<PyObject> function;
};

HookHandle register_hook(const Tensor& t, const nb::callable& hook) {
  HookHandle handle = t.register_hook(PythonHook{hold(hook)});
  // A hook may refer back to the tensor, so the garbage collector must track the tensor from now on.
  const nb::object wrapper = to_python(t);
  if (PyObject_GC_IsTracked(wrapper.ptr()) == 0) PyObject_GC_Track(wrapper.ptr());
  return handle;
}

// Calls `function` after each accumulation into the gradient of a leaf. It is kept among the node's hooks, as
// one that leaves the gradient alone, so that a handle can remove it.
HookHandle listen_to_gradient(const Tensor& t, const nb::callable& function) {
  check(t.requires_grad() && t.is_leaf(), "only a leaf that requires grad has a gradient that accumulates");
  const auto listener = std::make_shared<AccumulateGrad::Listener>([held = hold(function)](bool /*is_new*/) {
    const nb::gil_scoped_acquire locked;
    call_python(held.get());
  });
  leaf_of(t)->listen(listener);
  return t.register_hook([listener](const Tensor& /*grad*/) { return Tensor(); });
}

bool retains_grad(const Tensor& t) {
  if (t.is_leaf()) return false;
  const auto is_own = [&](const auto& entry) { return entry.second.lock() == variable_of(t).leaf; };
  return variable_of(t).leaf && std::ranges::any_of(edge_of(t).node->retained, is_own);
}

// Returns the hooks of the tensor's backward node, if this Python object is the only owner of that node. If
// anything else can still reach the hooks, the garbage collector must not free them, and the result is empty.
std::span<const std::shared_ptr<Hook>> hooks_owned_by(PyObject* object) {
  const Tensor* t = tensor_in(object);
  if (!t || t->impl_().references != 1 || t->impl_().tracking.use_count() != 1) return {};
  const AutogradMeta& variable = variable_of(*t);
  const std::shared_ptr<BackwardNode>& node = variable.edge.node;
  // A leaf tensor refers to its node twice, through `edge` and through `leaf`.
  if (!node || node.use_count() != (node == variable.leaf ? 2 : 1)) return {};
  return node->hooks;
}

// Formats the innermost Python frames, with which anomaly detection shows where an operator was called.
std::string python_stack() {
  const nb::gil_scoped_acquire locked;
  const nb::object lines = nb::module_::import_("traceback").attr("format_stack")("limit"_a = 8);
  return nb::cast<std::string>(nb::str("").attr("join")(lines));
}

}  // namespace

int visit_hooks(PyObject* tensor, visitproc visit, void* argument) {
  for (const std::shared_ptr<Hook>& hook : hooks_owned_by(tensor)) {
    const auto* python_hook = hook->function.target<PythonHook>();
    if (!python_hook || python_hook->function.use_count() != 1) continue;
    if (const int status = visit(python_hook->function.get(), argument); status != 0) return status;
  }
  return visit(reinterpret_cast<PyObject*>(Py_TYPE(tensor)), argument);
}

int clear_hooks(PyObject* tensor) {
  const std::span<const std::shared_ptr<Hook>> owned = hooks_owned_by(tensor);
  // The loop runs over a copy, because dropping a callable can run code that changes the list.
  for (const std::shared_ptr<Hook>& hook : std::vector(owned.begin(), owned.end())) hook->function = nullptr;
  return 0;
}

void bind_autograd(nb::module_& module) {
  describe_caller = python_stack;
  nb::class_<HookHandle>(module, "HookHandle")
      .def("remove", &HookHandle::remove)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](const HookHandle& handle, const nb::args& /*exception*/) { handle.remove(); });
  nb::class_<Edge>(module, "Node", "A step of the backward pass.")
      .def("name", [](const Edge& edge) { return edge.node->name(); })
      .def_prop_ro("next_functions",
                   [](const Edge& edge) {
                     nb::list next;
                     for (const Edge& input : edge.node->inputs)
                       next.append(nb::make_tuple(input.node ? nb::cast(input) : nb::none(), input.index));
                     return nb::tuple(next);
                   })
      .def(
          "__eq__", [](const Edge& a, const Edge& b) { return a.node == b.node; }, nb::is_operator())
      .def("__hash__", [](const Edge& edge) { return edge.node->sequence; })
      .def("__repr__", [](const Edge& edge) { return format("<gradient of {}>", edge.node->name()); });
  nb::borrow<nb::class_<Wrapper>>(module.attr("Tensor"))
      .def_prop_rw("requires_grad", &Tensor::requires_grad,
                   [](const Tensor& t, bool requires_grad) { t.requires_grad_(requires_grad); })
      .def("requires_grad_", &Tensor::requires_grad_, "requires_grad"_a = true)
      .def_prop_rw("grad", &Tensor::grad, &Tensor::set_grad, nb::for_setter(nb::arg("grad").none()))
      .def_prop_rw(
          "data", [](const Tensor& t) { return t.detach(); }, set_data)
      .def_prop_ro("is_leaf", &Tensor::is_leaf)
      .def_prop_ro("grad_fn", [](const Tensor& t) { return t.is_leaf() ? nb::none() : nb::cast(edge_of(t)); })
      .def_prop_rw(
          "_is_parameter", [](const Tensor& t) { return t.impl_().is_parameter; },
          [](const Tensor& t, bool is_parameter) { t.impl_().is_parameter = is_parameter; })
      .def("retain_grad", &Tensor::retain_grad)
      .def_prop_ro("retains_grad", retains_grad)
      .def("_listen_to_gradient", listen_to_gradient)
      .def_prop_ro("_version", [](const Tensor& t) { return is_meta(t) ? 0 : storage_of(t)->writes.load(); })
      .def("register_hook", register_hook, "hook"_a);

  module.def("is_grad_enabled", is_grad_enabled);
  module.def("_set_grad_enabled", set_grad_enabled);
  module.def("is_anomaly_enabled", autograd::is_anomaly_enabled);
  module.def("_set_anomaly_enabled", autograd::set_detect_anomaly);
  module.def("_differentiate",
             [](const TensorList& outputs, const TensorList& inputs, const TensorList& grad_outputs,
                bool retain_graph, bool create_graph, bool allow_unused, bool accumulates) {
               const autograd::Options options{grad_outputs, retain_graph, create_graph, allow_unused};
               TensorList grads;
               interruptibly([&] {
                 if (accumulates) {
                   autograd::backward(outputs, options, inputs);
                 } else {
                   grads = autograd::grad(outputs, inputs, options);
                 }
               });
               return grads;
             });
  module.def("_apply_function", apply_function);
  module.def("_checkpoint", [](nb::handle function, const TensorList& inputs) {
    checkpoint(wrap_tensor_function(function), inputs);
  });
  module.def("_gradcheck",
             [](nb::handle function, const TensorList& inputs, double eps, double atol, double rtol) {
               autograd::gradcheck(wrap_tensor_function(function), inputs, {eps, atol, rtol});
             });
  module.def("_gradgradcheck", [](nb::handle function, const TensorList& inputs, double eps, double atol,
                                  double rtol, const TensorList& grad_outputs) {
    autograd::gradgradcheck(wrap_tensor_function(function), inputs, {eps, atol, rtol}, grad_outputs);
  });
  nb::class_<LazyCompiler>(module, "_Compiler")
      .def(nb::init<double>())
      .def_prop_ro("compilations", &LazyCompiler::compilations)
      .def("run", [](LazyCompiler& compiler, nb::handle body) {
        nb::object result;
        const nb::gil_scoped_release released;
        compiler.run([&] {
          const nb::gil_scoped_acquire locked;
          result = call_python(body);
        });
        return result;
      });
  module.def("_latest_saved_bytes", [] { return latest_saved_bytes(); });
  module.def("_held_memory", [] {
    release_cached_memory();
    return held_memory();
  });
  module.def("_is_left_packed",
             [](const Tensor& t) { return !is_meta(t) && storage_of(t)->refill != nullptr; });
}

}  // namespace taper::python
