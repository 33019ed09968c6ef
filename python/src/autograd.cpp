// What taper.autograd, taper.compile and Tensor's members for gradients are made of.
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

TensorFunction from_python(nb::handle function) {
  return [held = hold(function)](const TensorList& inputs) {
    const nb::gil_scoped_acquire locked;
    return nb::cast<TensorList>(call_python(held.get(), inputs));
  };
}

// Python keeps the context. `forward` returns what it was told, after the outputs.
TensorList apply_function(const std::string& name, nb::handle forward, nb::handle backward,
                          const TensorList& inputs) {
  const auto run_forward = [&](const autograd::FunctionContext& context, const TensorList&) {
    auto [outputs, saved, dirty, constant, materializes] =
        nb::cast<std::tuple<TensorList, TensorList, TensorList, TensorList, bool>>(call_python(forward));
    context.save_for_backward(saved);
    context.mark_dirty(dirty);
    context.mark_non_differentiable(constant);
    context.set_materialize_grads(materializes);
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
  // Only a tensor with a hook can be part of a cycle, so the collector is spared all others.
  const nb::object wrapper = to_python(t);
  if (PyObject_GC_IsTracked(wrapper.ptr()) == 0) PyObject_GC_Track(wrapper.ptr());
  return handle;
}

// The hooks of the tensor's step, unless something other than this Python object can still reach them.
std::span<const std::shared_ptr<Hook>> hooks_owned_by(PyObject* object) {
  const Tensor* t = tensor_in(object);
  if (!t || t->impl_().references != 1 || t->impl_().tracking.use_count() != 1) return {};
  const Variable& variable = variable_of(*t);
  const std::shared_ptr<Backward>& step = variable.edge.node;
  if (!step || step.use_count() != (step == variable.leaf ? 2 : 1)) return {};
  return step->hooks;
}

std::string python_stack() {
  const nb::gil_scoped_acquire locked;
  const nb::object lines = nb::module_::import_("traceback").attr("format_stack")("limit"_a = 8);
  return nb::cast<std::string>(nb::str("").attr("join")(lines));
}

}  // namespace

int visit_hooks(PyObject* tensor, visitproc visit, void* argument) {
  for (const std::shared_ptr<Hook>& hook : hooks_owned_by(tensor)) {
    const auto* own = hook->function.target<PythonHook>();
    if (!own || own->function.use_count() != 1) continue;
    if (const int status = visit(own->function.get(), argument); status != 0) return status;
  }
  return visit(reinterpret_cast<PyObject*>(Py_TYPE(tensor)), argument);
}

int clear_hooks(PyObject* tensor) {
  const std::span<const std::shared_ptr<Hook>> owned = hooks_owned_by(tensor);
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
      .def("register_hook", register_hook, "hook"_a);

  module.def("is_grad_enabled", is_grad_enabled);
  module.def("_set_grad_enabled", set_grad_enabled);
  module.def("is_anomaly_enabled", autograd::is_anomaly_enabled);
  module.def("_set_anomaly_enabled", autograd::set_detect_anomaly);
  module.def("_differentiate",
             [](const TensorList& outputs, const TensorList& inputs, const TensorList& seeds,
                bool retain_graph, bool create_graph, bool allow_unused, bool accumulates) {
               const autograd::Options options{seeds, retain_graph, create_graph, allow_unused};
               TensorList grads;
               interruptibly([&] {
                 accumulates ? autograd::backward(outputs, options, inputs)
                             : void(grads = autograd::grad(outputs, inputs, options));
               });
               return grads;
             });
  module.def("_apply_function", apply_function);
  module.def("_checkpoint", [](nb::handle function, const TensorList& inputs) {
    checkpoint(from_python(function), inputs);
  });
  module.def("_gradcheck",
             [](nb::handle function, const TensorList& inputs, double eps, double atol, double rtol) {
               autograd::gradcheck(from_python(function), inputs, {eps, atol, rtol});
             });
  module.def("_gradgradcheck", [](nb::handle function, const TensorList& inputs, double eps, double atol,
                                  double rtol, const TensorList& seeds) {
    autograd::gradgradcheck(from_python(function), inputs, {eps, atol, rtol}, seeds);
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
}

}  // namespace taper::python
