// Reverse-mode differentiation. Tensor has the rest: requires_grad_(), backward(), grad() and hooks.
#pragma once

#include <taper/tensor.h>

namespace taper {

// Whether this thread records what it computes from tensors that require grad.
bool is_grad_enabled();
void set_grad_enabled(bool enabled);

// Turns recording off, or on, for as long as it lives.
class GradModeGuard {
 public:
  explicit GradModeGuard(bool enabled) : before_(is_grad_enabled()) { set_grad_enabled(enabled); }
  GradModeGuard(const GradModeGuard&) = delete;
  GradModeGuard& operator=(const GradModeGuard&) = delete;
  ~GradModeGuard() { set_grad_enabled(before_); }

 private:
  bool before_;
};

struct NoGradGuard : GradModeGuard {
  NoGradGuard() : GradModeGuard(false) {}
};

using TensorFunction = std::function<TensorList(const TensorList&)>;

// Calls `function`, and keeps none of what its gradient needs: that is computed again in the backward pass,
// with the same random numbers and with no effect on running statistics.
TensorList checkpoint(const TensorFunction& function, const TensorList& inputs);

namespace detail {
class FunctionBackward;
}

namespace autograd {

struct Options {
  // One for each output. That of an output with one element may be left out.
  TensorList grad_outputs = {};
  // Keeps what was saved, for another backward pass. By default only with `create_graph`.
  std::optional<bool> retain_graph = {};
  // Records the backward pass, so that its results can be differentiated.
  bool create_graph = false;
  // An input that the outputs do not depend on gets an undefined gradient, and is no error.
  bool allow_unused = false;
};

// Adds to the grad() of every leaf that `outputs` depend on, or of `inputs` alone.
void backward(const TensorList& outputs, const Options& options = {}, const TensorList& inputs = {});
// Returns the gradients, and changes no grad().
TensorList grad(const TensorList& outputs, const TensorList& inputs, const Options& options = {});

// What a custom function's forward leaves for its backward.
class FunctionContext {
 public:
  void save_for_backward(const TensorList& tensors) const;
  TensorList saved_tensors() const;
  bool needs_input_grad(size_t index) const;
  // Inputs that forward has written. It must return them.
  void mark_dirty(const TensorList& inputs) const;
  void mark_non_differentiable(const TensorList& outputs) const;
  // With false, an unused output's gradient is undefined in place of zeros.
  void set_materialize_grads(bool materialize) const;

  explicit FunctionContext(detail::FunctionBackward& node) : node_(node) {}

 private:
  detail::FunctionBackward& node_;
};

// An operation with a gradient of its own. `forward` is not recorded. `backward` takes a gradient for each
// output, and returns one for each input.
struct Function {
  TensorList operator()(const TensorList& inputs) const;

  std::string name;
  std::function<TensorList(const FunctionContext&, const TensorList&)> forward, backward;
};

// While it is on, a gradient that holds a NaN is an error, which names the operator that made it.
void set_detect_anomaly(bool enabled);
bool is_anomaly_enabled();

struct Tolerance {
  double eps = 1e-6, atol = 1e-5, rtol = 1e-3;
};

// Compare gradients with finite differences, for the inputs that require grad. Those should be float64.
// A difference is an error.
void gradcheck(const TensorFunction& function, const TensorList& inputs, const Tolerance& tolerance = {});
void gradgradcheck(const TensorFunction& function, const TensorList& inputs, const Tolerance& tolerance = {},
                   const TensorList& grad_outputs = {});

}  // namespace autograd
}  // namespace taper
