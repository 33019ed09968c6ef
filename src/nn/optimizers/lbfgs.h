// The limited-memory BFGS method, which treats all the parameters as one vector.
#pragma once

#include "nn/optim.h"

namespace taper::detail {

// What LBFGS keeps between steps, by PyTorch's names.
struct LbfgsState {
  // Calls body(name, field) for each field.
  template <class Body>
  void for_fields(Body body) {
    body("func_evals", func_evals);
    body("n_iter", n_iter);
    body("d", d);
    body("t", t);
    body("old_dirs", old_dirs);
    body("old_stps", old_stps);
    body("ro", ro);
    body("H_diag", h_diag);
    body("prev_flat_grad", prev_flat_grad);
    body("prev_loss", prev_loss);
  }

  int64_t func_evals = 0;
  int64_t n_iter = 0;
  // The latest direction, and how far along it the parameters moved.
  Tensor d;
  double t = 0;
  // For each remembered iteration: the change of the gradient, the change of the parameters, and 1 over their
  // dot product.
  TensorList old_dirs;
  TensorList old_stps;
  std::vector<double> ro;
  // The multiple of the identity from which the estimate of the inverse Hessian starts.
  double h_diag = 1;
  Tensor prev_flat_grad;
  double prev_loss = 0;
};

// Runs up to `max_iter` iterations. `closure` computes the gradients, and returns the loss.
void step_lbfgs(const TensorList& params, const optim::Options& options, LbfgsState& state,
                FunctionRef<double()> closure);

// The state as C++ optimizers store it. An item of a list has a key such as "old_dirs.0".
TensorDict to_tensors(LbfgsState state);
LbfgsState lbfgs_state_from(const TensorDict& tensors);

}  // namespace taper::detail
