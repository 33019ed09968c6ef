// Gradients and optimizers in the C API.
#include <taper/autograd.h>

#include "capi/boundary.h"
#include "nn/optimizers/options.h"

using namespace taper;
using namespace taper::detail;
using namespace taper::detail::capi;

struct taper_optimizer : optim::Optimizer {
  taper_optimizer(Method chosen, TensorList parameters)
      : Optimizer(chosen, std::move(parameters), default_options(chosen)), method(chosen) {}
  Method method;
};

namespace {

autograd::Options to_grad_options(taper_tensor* const* grad_outputs, size_t count, uint32_t flags) {
  check_flags(flags, TAPER_RETAIN_GRAPH | TAPER_CREATE_GRAPH | TAPER_ALLOW_UNUSED);
  const bool create_graph = (flags & TAPER_CREATE_GRAPH) != 0;
  const bool retain_graph = create_graph || (flags & TAPER_RETAIN_GRAPH) != 0;
  const bool allow_unused = (flags & TAPER_ALLOW_UNUSED) != 0;
  return {from_handles(grad_outputs, grad_outputs ? count : 0, "grad_outputs"), retain_graph, create_graph,
          allow_unused};
}

Method to_method(std::string_view name) {
  const Method method = method_named(name);
  check(method != Method::lbfgs, "LBFGS needs a closure, so only C++ and Python have it");
  return method;
}

}  // namespace

taper_status taper_tensor_set_requires_grad(taper_tensor* tensor, int32_t requires_grad) {
  return guarded([&] { from_handle(given(tensor, "tensor")).requires_grad_(requires_grad != 0); });
}

int32_t taper_tensor_requires_grad(const taper_tensor* tensor) {
  return tensor && from_handle(tensor).requires_grad() ? 1 : 0;
}

taper_status taper_tensor_grad(const taper_tensor* tensor, taper_tensor** grad) {
  return guarded([&] {
    const std::span slot = cleared(grad, 1, "grad");
    return_dense({from_handle(given(tensor, "tensor")).grad()}, slot);
  });
}

taper_status taper_tensor_zero_grad(taper_tensor* tensor) {
  return guarded([&] { from_handle(given(tensor, "tensor")).set_grad({}); });
}

taper_status taper_backward(taper_tensor* const* outputs, taper_tensor* const* grad_outputs,
                            size_t output_count, uint32_t flags) {
  return guarded([&] {
    autograd::backward(from_handles(outputs, output_count, "outputs"),
                       to_grad_options(grad_outputs, output_count, flags));
  });
}

taper_status taper_grad(taper_tensor* const* outputs, taper_tensor* const* grad_outputs, size_t output_count,
                        taper_tensor* const* inputs, taper_tensor** grads, size_t input_count,
                        uint32_t flags) {
  return guarded([&] {
    const std::span slots = cleared(grads, input_count, "grads");
    return_dense(autograd::grad(from_handles(outputs, output_count, "outputs"),
                                from_handles(inputs, input_count, "inputs"),
                                to_grad_options(grad_outputs, output_count, flags)),
                 slots);
  });
}

taper_status taper_optimizer_create(const char* method, taper_tensor* const* parameters, size_t count,
                                    taper_optimizer** optimizer) {
  return guarded([&] {
    taper_optimizer*& result = cleared(optimizer, "optimizer");
    result = new taper_optimizer(to_method(given(method, "method")),
                                 from_handles(parameters, count, "parameters"));
  });
}

taper_status taper_optimizer_set_option(taper_optimizer* optimizer, const char* name, double value) {
  return guarded([&] {
    optim::Options& options = given(optimizer, "optimizer")->param_groups[0].options;
    options = with_option(options, optimizer->method, given(name, "name"), value);
  });
}

taper_status taper_optimizer_step(taper_optimizer* optimizer) {
  return guarded([&] { given(optimizer, "optimizer")->step(); });
}

taper_status taper_optimizer_zero_grad(taper_optimizer* optimizer) {
  return guarded([&] { given(optimizer, "optimizer")->zero_grad(); });
}

taper_status taper_optimizer_save(const taper_optimizer* optimizer, const char* path) {
  return guarded([&] { save_tensors(given(optimizer, "optimizer")->state_dict(), given(path, "path")); });
}

taper_status taper_optimizer_load(taper_optimizer* optimizer, const char* path) {
  return guarded([&] { given(optimizer, "optimizer")->load_state_dict(load_tensors(given(path, "path"))); });
}

void taper_optimizer_free(taper_optimizer* optimizer) { delete optimizer; }
