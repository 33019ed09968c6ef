// Which options and which state each optimizer has, by PyTorch's names.
#pragma once

#include <span>

#include "nn/optim.h"

namespace taper::detail {

// Finds a method by the lower-case name of its class, such as "rmsprop". It throws if there is none.
Method method_named(std::string_view name);
// PyTorch's defaults.
optim::Options default_options(Method method);
// The keys that the state of a parameter may have. LBFGS, whose state belongs to no parameter, has none.
std::span<const std::string_view> state_keys(Method method);

// Calls body(name, option) for each option that the method reads. An option is a number, a bool, an optional
// number or an array of numbers.
template <class Body>
void for_options(optim::Options& options, Method method, Body body) {
  using enum Method;
  const auto of = [&](std::initializer_list<Method> methods, const char* name, auto& option) {
    if (std::ranges::find(methods, method) != methods.end()) body(name, option);
  };
  body("lr", options.lr);
  if (method != rprop && method != sparse_adam && method != lbfgs) body("weight_decay", options.weight_decay);
  if (method != muon && method != lbfgs) body("maximize", options.maximize);
  of({sgd, rmsprop, muon}, "momentum", options.momentum);
  of({sgd}, "dampening", options.dampening);
  of({sgd, muon}, "nesterov", options.nesterov);
  of({adam, adamw, adamax, nadam, radam, sparse_adam}, "betas", options.betas);
  of({adam, adamw, adamax, nadam, radam, sparse_adam, rmsprop, adagrad, adadelta, muon}, "eps", options.eps);
  of({adam, adamw}, "amsgrad", options.amsgrad);
  of({rmsprop, asgd}, "alpha", options.alpha);
  of({rmsprop}, "centered", options.centered);
  of({adagrad}, "lr_decay", options.lr_decay);
  of({adagrad}, "initial_accumulator_value", options.initial_accumulator_value);
  of({adadelta}, "rho", options.rho);
  of({nadam}, "momentum_decay", options.momentum_decay);
  of({nadam, radam}, "decoupled_weight_decay", options.decoupled_weight_decay);
  of({asgd}, "lambd", options.lambd);
  of({asgd}, "t0", options.t0);
  of({rprop}, "etas", options.etas);
  of({rprop}, "step_sizes", options.step_sizes);
  of({adafactor}, "beta2_decay", options.beta2_decay);
  of({adafactor}, "eps.0", options.eps1);
  of({adafactor}, "eps.1", options.eps2);
  of({adafactor}, "d", options.d);
  of({muon}, "ns_coefficients", options.ns_coefficients);
  of({muon}, "ns_steps", options.ns_steps);
  of({muon}, "match_rms_adamw", options.match_rms_adamw);
  of({lbfgs}, "max_iter", options.max_iter);
  of({lbfgs}, "max_eval", options.max_eval);
  of({lbfgs}, "tolerance_grad", options.tolerance_grad);
  of({lbfgs}, "tolerance_change", options.tolerance_change);
  of({lbfgs}, "history_size", options.history_size);
  of({lbfgs}, "strong_wolfe", options.strong_wolfe);
}

// Calls exchange(name, value) for each number among the method's options, by its name in a C++ state dict,
// such as "betas.0". The option becomes what `exchange` returns. An optional number that is not set has no
// value.
void exchange_options(optim::Options& options, Method method,
                      FunctionRef<std::optional<double>(const std::string&, std::optional<double>)> exchange);

}  // namespace taper::detail
