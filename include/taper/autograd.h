// Reverse-mode automatic differentiation. Tensor has the rest: requires_grad_(), backward(), grad() and
// hooks.
#pragma once

#include <taper/tensor.h>

namespace taper {

// Returns whether the calling thread records operators on tensors that require grad.
bool is_grad_enabled();

// Turns that recording on or off for the calling thread.
void set_grad_enabled(bool enabled);

// Turns recording on or off while the guard lives, and then restores the earlier setting.
class GradModeGuard {
 public:
  // Sets the calling thread's mode. A guard cannot be copied.
  explicit GradModeGuard(bool enabled) : before_(is_grad_enabled()) { set_grad_enabled(enabled); }
  GradModeGuard(const GradModeGuard&) = delete;
  GradModeGuard& operator=(const GradModeGuard&) = delete;
  ~GradModeGuard() { set_grad_enabled(before_); }

 private:
  bool before_;
};

// Turns recording off while the guard lives, like torch.no_grad().
struct NoGradGuard : GradModeGuard {
  // Turns recording off for the calling thread.
  NoGradGuard() : GradModeGuard(false) {}
};

// A function from tensors to tensors.
using TensorFunction = std::function<TensorList(const TensorList&)>;

// Calls `function` without saving its activations. The backward pass computes them again, with the same
// random numbers and with no effect on running statistics.
TensorList checkpoint(const TensorFunction& function, const TensorList& inputs);

namespace detail {
class FunctionBackward;
}

namespace autograd {

// Options of backward() and grad().
struct Options {
  // The gradient of each output. It may be left out for an output with one element.
  TensorList grad_outputs = {};
  // Keeps the saved tensors, so that another backward pass can run. The default is `create_graph`.
  std::optional<bool> retain_graph = {};
  // Records the backward pass, so that the gradients can be differentiated in turn.
  bool create_graph = false;
  // Gives an undefined gradient, instead of an error, for an input that the outputs do not depend on.
  bool allow_unused = false;
};

// Adds to the grad() of every leaf that `outputs` depend on. If `inputs` is not empty, only those tensors
// receive gradients.
void backward(const TensorList& outputs, const Options& options = {}, const TensorList& inputs = {});

// Returns the gradient of `outputs` with respect to each of `inputs`, and changes no tensor's grad().
TensorList grad(const TensorList& outputs, const TensorList& inputs, const Options& options = {});

// Carries information from a custom function's forward to its backward, like PyTorch's `ctx`.
class FunctionContext {
 public:
  // Keeps tensors for the backward pass.
  void save_for_backward(const TensorList& tensors) const;
  // Returns the tensors that save_for_backward() was given.
  TensorList saved_tensors() const;
  // Returns whether the input at this position needs a gradient.
  bool needs_input_grad(size_t index) const;
  // Declares the inputs that forward has changed in place. Forward must also return them.
  void mark_dirty(const TensorList& inputs) const;
  // Declares the outputs that have no gradient.
  void mark_non_differentiable(const TensorList& outputs) const;
  // Chooses what backward receives for an unused output: zeros (the default), or an undefined tensor.
  void set_materialize_grads(bool materialize) const;

  // For Taper's own use.
  explicit FunctionContext(detail::FunctionBackward& node) : node_(node) {}

 private:
  detail::FunctionBackward& node_;
};

// An operation with a hand-written gradient, like a subclass of torch.autograd.Function.
struct Function {
  // Runs `forward`, and makes `backward` its gradient.
  TensorList operator()(const TensorList& inputs) const;

  // The name that errors and profiles show.
  std::string name;
  // `forward` takes the inputs, and its operators are not recorded. `backward` takes a gradient for each
  // output, and returns a gradient for each input.
  std::function<TensorList(const FunctionContext&, const TensorList&)> forward, backward;
  // For forward mode, which refuses a function without it. It takes a tangent for each input, and returns a
  // tangent for each output. Its context has the tensors that `forward` saved.
  std::function<TensorList(const FunctionContext&, const TensorList&)> jvp = {};
};

// Turns anomaly detection on or off. While it is on, a gradient that holds a NaN is an error, and the error
// names the operator that made the NaN.
void set_detect_anomaly(bool enabled);

// Returns whether anomaly detection is on.
bool is_anomaly_enabled();

// The tolerances of gradcheck() and gradgradcheck().
struct Tolerance {
  // The step of the finite differences, and the absolute and relative error that is allowed.
  double eps = 1e-6, atol = 1e-5, rtol = 1e-3;
};

// Compares the gradients of `function` with finite differences, and throws Error if they differ. It checks
// the inputs that require grad, which should be float64.
void gradcheck(const TensorFunction& function, const TensorList& inputs, const Tolerance& tolerance = {});

// Checks second derivatives in the way that gradcheck() checks first derivatives.
void gradgradcheck(const TensorFunction& function, const TensorList& inputs, const Tolerance& tolerance = {},
                   const TensorList& grad_outputs = {});

}  // namespace autograd
}  // namespace taper
